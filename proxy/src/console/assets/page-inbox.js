import { canAct, get, latest, poll } from "./api.js";
import { fill, h } from "./dom.js";
import { filters } from "./filters.js";
import { count, number } from "./format.js";
import { InboxList } from "./inbox-list.js";
import { bind } from "./keys.js";
import { parameters } from "./router.js";
import { makeRule } from "./rule.js";
import { refreshShell, showInbox } from "./shell.js";
import { acknowledge, approve, mute, reject } from "./triage.js";
import { action, button, code, empty, heading } from "./widgets.js";

/** @import { Group, Inbox, Page } from "./types.js" */
/**
 * @typedef {object} Command
 * @property {string} label
 * @property {string} key
 * @property {(group: Group) => boolean} suits
 * @property {(groups: [Group, ...Group[]]) => Promise<boolean>} run
 * @property {boolean} [isSingle]
 * @property {import("./icons.js").IconName} [icon] Stands for the label in a row.
 */

const PAGE = 200;
/** The refusals that an `allow` rule can lift. */
const CURABLE = ["NO_MATCHING_RULE", "CHECKPOINT_UNAVAILABLE", "SHELL_NOT_READ_ONLY"];

/** @type {Command[]} */
const COMMANDS = [
  { label: "Approve", key: "a", suits: (group) => group.class === "held" || group.class === "refused", run: approve },
  { label: "Reject", key: "r", suits: (group) => group.class === "held", run: reject },
  {
    label: "Make a rule",
    key: "n",
    suits: (group) => CURABLE.includes(group.code ?? ""),
    run: ([group]) => makeRule(group),
    isSingle: true,
  },
  { label: "Acknowledge", key: "e", suits: () => true, run: acknowledge, icon: "check" },
  { label: "Mute", key: "m", suits: () => true, run: mute, icon: "mute" },
];

function query() {
  const { class: kind, agent, q, all } = parameters();
  return { class: kind, agent, q, all };
}

const isFiltered = () => Object.values(query()).some(Boolean);

function nothing() {
  if (isFiltered())
    return empty("search", "No group matches", h("a", { href: "/" }, "Clear the filters"), " to see the whole inbox.");
  return empty(
    "inbox",
    "Nothing needs you",
    "Held calls, refusals and failed verifications appear here as they happen. To see what your policy would refuse, start an agent with ",
    code("veda run --observe -- CMD"),
    ".",
  );
}

function toolbar(/** @type {() => unknown} */ onchange) {
  const filter = filters(onchange);
  return h(
    "search",
    { class: "toolbar" },
    filter.segments("class", "Kind", [
      ["", "All"],
      ["held", "Held"],
      ["refused", "Refused"],
      ["would_refuse", "Would refuse"],
      ["failed", "Failed"],
    ]),
    filter.search(),
    filter.text("agent", "Agent"),
    filter.choice("all", "State", [
      ["", "To review"],
      ["true", "Everything"],
    ]),
  );
}

/** @type {Page} */
export async function inboxPage({ signal }) {
  let limit = PAGE;
  let total = 0;
  let offered = "";
  const list = new InboxList(rowActions, showSelection);
  const all = h("input", {
    type: "checkbox",
    "aria-label": "Select all",
    disabled: !canAct(),
    onclick: () => list.selectAll(),
  });
  const summary = h("span");
  const bulk = h("div", { class: "actions" });
  const bar = h("div", { class: "bulk" }, all, summary, bulk);
  const blank = h("div");
  const more = button(
    "Show more",
    () => {
      limit += PAGE;
      return refresh();
    },
    { kind: "more" },
  );

  const refresh = latest(
    () => get("/api/inbox", { ...query(), limit }),
    (/** @type {Inbox} */ inbox) => {
      total = inbox.total;
      list.show(inbox.groups);
      bar.hidden = list.size === 0;
      more.hidden = list.size >= total;
      if (list.size > 0) fill(blank);
      else if (blank.textContent !== nothing().textContent) fill(blank, nothing());
      if (!isFiltered() && !signal.aborted) showInbox(inbox);
    },
  );

  /**
   * @param {Command} command
   * @param {Group[]} groups
   */
  async function perform(command, groups) {
    const [first, ...rest] = groups.filter(command.suits);
    if (!first || (command.isSingle && groups.length > 1) || !(await command.run([first, ...rest]))) return;
    if (list.selected.some((group) => group.id === first.id)) list.selectAll(false);
    await Promise.all([refresh(), isFiltered() && refreshShell()]);
  }

  /** @param {Group} group */
  function rowActions(group) {
    const fits = (/** @type {Command} */ command) =>
      command.suits(group) && (command.run !== approve || group.class === "held");
    return COMMANDS.filter(fits).map((command) => {
      const { label, key, icon } = command;
      const look = icon ? { icon, kind: "quiet", hint: label } : { kind: key === "a" ? "primary" : "" };
      return action(icon ? "" : label, () => perform(command, [group]), look);
    });
  }

  function showSelection() {
    const { selected, size } = list;
    all.checked = size > 0 && selected.length === size;
    all.indeterminate = selected.length > 0 && !all.checked;
    const shown = size < total ? `${number(size)} of ${count(total, "group")}` : count(total, "group");
    const calls = selected.reduce((sum, group) => sum + group.calls, 0);
    fill(summary, selected.length ? `${number(selected.length)} selected · ${count(calls, "call")}` : shown);
    const commands = COMMANDS.filter(
      (command) => selected.some(command.suits) && !(command.isSingle && selected.length > 1),
    );
    const keys = commands.map((command) => command.key).join("");
    if (keys === offered) return;
    offered = keys;
    fill(
      bulk,
      commands.map((command) =>
        action(command.label, () => perform(command, list.selected), { hint: `Key: ${command.key}` }),
      ),
    );
  }

  const chosen = () => (list.selected.length ? list.selected : [list.focused ?? []].flat());
  bind({ j: () => list.move(1), k: () => list.move(-1) }, signal);
  if (canAct()) {
    const commands = Object.fromEntries(COMMANDS.map((command) => [command.key, () => perform(command, chosen())]));
    bind({ ...commands, x: () => list.toggleFocused(), "*": () => list.selectAll() }, signal);
  }
  await refresh();
  void poll(2, refresh, signal);
  return {
    title: "Inbox",
    content: [
      heading("Inbox", "Held calls, refusals and failed verifications, with like calls grouped."),
      toolbar(refresh),
      h("div", { class: "panel" }, bar, list.element, blank),
      more,
    ],
  };
}
