import { get } from "./api.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { code, empty, heading, table, when } from "./widgets.js";

/** @type {import("./types.js").Page} */
export async function runsPage() {
  /** @type {{ runs: { run: string, agent: string, time: string }[] }} */
  const { runs } = await get("/api/runs");
  const rows = runs.map(({ run, agent, time }) => [
    h("a", { class: "target", href: `/runs/${encodeURIComponent(run)}` }, run),
    agent,
    h("div", { class: "meta" }, when(time), h("span", {}, ago(time))),
  ]);
  return {
    title: "Runs",
    content: [
      heading("Runs", "Each time that an agent was started, newest first."),
      h(
        "div",
        { class: "panel" },
        rows.length
          ? table(["Run", "Agent", "Started"], rows)
          : empty(
              "runs",
              "No runs yet",
              code("veda run -- CMD"),
              " starts an agent behind the proxy and checkpoints its workspace, so that the whole run can be undone.",
            ),
      ),
    ],
  };
}
