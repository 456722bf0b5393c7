// Turns an inbox group into a rule, with a preview of the past calls that it would change.

import { get, latest, post } from "./api.js";
import { dialog } from "./dialog.js";
import { fill, h, lines } from "./dom.js";
import { count, number } from "./format.js";
import { badge, code, explain, field, note, notice, table, toast } from "./widgets.js";

/** @import { Group, Preview } from "./types.js" */

const TYPING_PAUSE_MS = 400;

/** @param {Preview} preview */
function changes({ examined, unknown, changed, changes }) {
  return [
    h("h3", {}, `${number(changed)} of ${count(examined, "past call")} would be decided differently`),
    unknown > 0 && note(`Too little is on record to judge ${count(unknown, "call")} again.`),
    changes.length > 0 &&
      table(
        ["Agent", "Target", "Was", "Would be"],
        changes.map((change) => [change.agent, code(change.target), badge(change.was), badge(change.now)]),
      ),
    changed > changes.length && note(`And ${number(changed - changes.length)} more.`),
  ];
}

/** @param {Group} group */
export async function makeRule(group) {
  /** @type {{ toml: string }} */
  const { toml } = await get(`/api/inbox/${group.id}/rule`);
  const editor = h("textarea", { rows: toml.trim().split("\n").length + 1, spellcheck: "false" }, lines(toml));
  const effect = h("div", { class: "stack", "aria-live": "polite" }, note("Replaying past calls…"));
  let previewed = "";
  let timer = 0;
  const preview = latest(
    async () => {
      const draft = editor.value;
      const refusal = (/** @type {unknown} */ error) =>
        notice("refused", h("code", { class: "lines" }, lines(explain(error))));
      return { draft, shown: await post("/api/policy/preview", { toml: draft }).then(changes, refusal) };
    },
    ({ draft, shown }) => {
      previewed = draft;
      fill(effect, shown);
    },
  );
  editor.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(preview, TYPING_PAUSE_MS);
  });
  void preview();
  const work = async () => {
    if (previewed !== editor.value) throw new Error("The preview was not ready. Read it, then add the rule.");
    await post("/api/policy/rules", { toml: editor.value });
    toast("Rule added");
  };
  return dialog("Make a rule", [field("Rule to add to the configuration", editor), effect], {
    label: "Add rule",
    work,
  });
}
