import { address, get, latest } from "./api.js";
import { callTable } from "./call-parts.js";
import { fill, h } from "./dom.js";
import { filters } from "./filters.js";
import { moment, short } from "./format.js";
import { icon } from "./icons.js";
import { parameters } from "./router.js";
import { button, code, empty, heading } from "./widgets.js";

/** @import { Call, Page } from "./types.js" */

const PAGE = 100;
const FILTERS = ["q", "agent", "code", "decision", "verdict", "run", "group", "since", "until"];

function query() {
  const { hours, ...given } = parameters();
  const since = Number(hours) > 0 ? new Date(Date.now() - Number(hours) * 3_600_000).toISOString() : given.since;
  return { ...Object.fromEntries(FILTERS.map((name) => [name, given[name]])), since };
}

/** The filters that only a link sets, each of which can be taken off. */
function chips() {
  const { run, group, since, until } = parameters();
  const labels = {
    run: run && `Run ${short(run)}`,
    group: group && "One inbox group",
    since: since && `Since ${moment(since)}`,
    until: until && `Until ${moment(until)}`,
  };
  return Object.entries(labels).map(
    ([name, label]) =>
      label &&
      h(
        "a",
        { class: "button", title: "Remove this filter", href: address("/calls", { ...parameters(), [name]: "" }) },
        label,
        icon("cross"),
      ),
  );
}

function nothing() {
  if (location.search)
    return empty("search", "No call matches", h("a", { href: "/calls" }, "Clear the filters"), " to see every call.");
  return empty(
    "calls",
    "No calls yet",
    "Start an agent with ",
    code("veda run -- CMD"),
    ", or wrap an MCP client’s servers with ",
    code("veda connect"),
    ".",
  );
}

/** @type {Page} */
export async function callsPage() {
  /** @type {Call[]} */
  let calls = [];
  const results = h("div", { class: "panel" });

  /** @param {Call[]} newer Those already shown. */
  async function load(newer) {
    const until = newer.length > 0 && { until: newer.at(-1)?.time };
    /** @type {{ calls: Call[] }} */
    const page = await get("/api/calls", { ...query(), ...until, limit: PAGE });
    return { all: [...newer, ...page.calls], hasMore: page.calls.length === PAGE };
  }

  const extend = latest(
    () => load(calls),
    ({ all, hasMore }) => {
      calls = all;
      more.hidden = !hasMore;
      fill(results, calls.length ? callTable(calls) : nothing());
    },
  );
  const search = () => {
    calls = [];
    return extend();
  };
  const more = button("Show older calls", extend, { kind: "more" });
  const filter = filters(search);
  await search();
  return {
    title: "Calls",
    content: [
      heading("Calls", "Everything that agents asked for, newest first.", chips(), button("Refresh", search)),
      h(
        "search",
        { class: "toolbar" },
        filter.search(),
        filter.text("agent", "Agent"),
        filter.text("code", "Code"),
        filter.choice("decision", "Decision", [
          ["", "Any decision"],
          ["allowed", "Allowed"],
          ["held", "Held"],
          ["refused", "Refused"],
          ["would_refuse", "Would refuse"],
        ]),
        filter.choice("verdict", "Verdict", [
          ["", "Any verdict"],
          ["PASS", "PASS"],
          ["FAIL", "FAIL"],
          ["INCONCLUSIVE", "INCONCLUSIVE"],
        ]),
        filter.choice("hours", "Period", [
          ["", "Any time"],
          ["1", "Last hour"],
          ["24", "Last day"],
          ["168", "Last week"],
          ["720", "Last 30 days"],
        ]),
      ),
      results,
      more,
    ],
  };
}
