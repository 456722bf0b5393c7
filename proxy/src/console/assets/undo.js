// Shows what an undo would change, and carries it out.

import { get, post } from "./api.js";
import { dialog } from "./dialog.js";
import { h, lines } from "./dom.js";
import { count } from "./format.js";
import { render } from "./router.js";
import { action, badge, code, note, notice, toast } from "./widgets.js";

/** @import { Undo } from "./types.js" */

const MAX_STEPS = 200;

/** @param {string} text A unified diff. */
function diff(text) {
  const kind = (/** @type {string} */ line) => ({ "+": "good", "-": "bad", "@": "muted" })[line.charAt(0)];
  const rows = text
    .replace(/^--- .*\n\+\+\+ .*\n/, "")
    .replace(/\n$/, "")
    .split("\n");
  return h(
    "pre",
    { class: "diff", tabindex: 0 },
    rows.map((line) => h("span", { class: kind(line) }, lines(`${line}\n`))),
  );
}

/** @param {Undo["calls"][number]} item */
export function steps(item) {
  return [
    item.reason && notice("held", item.reason),
    item.steps
      .slice(0, MAX_STEPS)
      .map((step) => [h("p", {}, badge("plain", step.action), " ", code(step.path)), step.diff && diff(step.diff)]),
    item.steps.length > MAX_STEPS && note(`And ${count(item.steps.length - MAX_STEPS, "more change")}.`),
  ];
}

/** @param {Undo} undo */
function course(undo) {
  return [
    undo.irreversible.length > 0 &&
      notice(
        "held",
        h(
          "div",
          {},
          h("strong", {}, `${count(undo.irreversible.length, "call")} cannot be undone`),
          undo.irreversible.slice(0, MAX_STEPS).map((call) => h("div", {}, code(call.target))),
        ),
      ),
    undo.calls.map((item) =>
      h(
        "div",
        { class: "stack inset" },
        h("h3", {}, item.result !== "planned" && [badge(item.result), " "], code(item.target)),
        steps(item),
      ),
    ),
  ];
}

/**
 * @param {string} id
 * @param {"call" | "run"} subject
 */
async function confirmUndo(id, subject) {
  /** @type {Undo} */
  let undo = await get(`/api/undo/${id}`);
  if (undo.calls.length === 0) return dialog("Nothing is left to undo", course(undo));
  const work = async () => {
    undo = await post(`/api/undo/${id}`);
  };
  const content = [
    note("Newest first. The undo stops at anything that has changed since, and can itself be undone."),
    course(undo),
  ];
  if (!(await dialog(`Undo this ${subject}?`, content, { label: "Undo", work }))) return;
  await render();
  if (undo.calls.some((item) => item.result !== "undone")) return dialog("The undo stopped", course(undo));
  if (undo.calls.some((item) => item.reason)) return dialog("Undone, with a caveat", course(undo));
  toast(`${count(undo.calls.length, "call")} undone and verified`);
}

/**
 * @param {string} id
 * @param {"call" | "run"} subject
 */
export const undoButton = (id, subject) => action(`Undo ${subject}`, () => confirmUndo(id, subject), { icon: "undo" });
