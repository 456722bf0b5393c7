// The pieces that pages are made of.

import { canAct } from "./api.js";
import { h, lines, slot } from "./dom.js";
import { capital, moment, number, words } from "./format.js";
import { icon } from "./icons.js";

/** @import { Child } from "./types.js" */
/** @import { IconName } from "./icons.js" */
/** @typedef {{ kind?: string, icon?: IconName, hint?: string }} Look */

/** @type {Record<string, string>} */
const TONES = Object.fromEntries(
  Object.entries({
    good: ["allowed", "pass", "approved", "undone", "intact"],
    bad: ["refused", "rejected", "stopped", "tampered"],
    wait: ["held", "inconclusive"],
    info: ["would_refuse"],
    fail: ["fail", "failed"],
  }).flatMap(([tone, states]) => states.map((state) => [state, tone])),
);

/** @param {string} state */
export const tone = (state) => TONES[state.toLowerCase()] ?? "plain";

/**
 * @param {string} state A decision, a verdict or the like, which gives the colour.
 * @param {string} label
 */
export const badge = (state, label = words(state)) => h("span", { class: `badge ${tone(state)}` }, label);

/** @param {Child} text */
export const code = (text) => h("code", {}, text);

/** @param {Child[]} children */
export const note = (...children) => h("p", { class: "muted" }, children);

/** @param {string} time */
export const when = (time) => h("time", { datetime: time, title: time }, moment(time));

/**
 * @param {string} state
 * @param {Child[]} children
 */
export const notice = (state, ...children) => h("div", { class: `notice ${tone(state)}` }, children);

/** @param {unknown} error */
export const explain = (error) => capital(error instanceof Error ? error.message : String(error));

/**
 * Shows a passing message.
 * @param {string} text
 */
export function toast(text, isError = false) {
  const element = h("div", { class: "toast" }, icon(isError ? "alert" : "check"), text);
  slot("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), isError ? 10_000 : 4000);
}

/**
 * Does `work`, and tells the operator if it fails.
 * @param {() => unknown} work
 */
export async function attempt(work) {
  try {
    await work();
  } catch (error) {
    toast(explain(error), true);
  }
}

/**
 * A button that ignores clicks until its work is done.
 * @param {string} label Empty for an icon alone, which `hint` then names.
 * @param {() => unknown} work
 * @param {Look} look
 */
export function button(label, work, look = {}) {
  const onclick = async () => {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    await attempt(work);
    element.ariaBusy = null;
  };
  const kind = `button ${look.kind ?? ""} ${label ? "" : "square"}`;
  const attributes = { type: "button", class: kind, title: look.hint, "aria-label": !label && look.hint, onclick };
  const element = h("button", attributes, look.icon && icon(look.icon), label);
  return element;
}

/**
 * A button that only an approver gets.
 * @param {Parameters<typeof button>} parameters
 */
export const action = (...parameters) => canAct() && button(...parameters);

/**
 * @param {Child} title
 * @param {Child} subtitle
 * @param {Child[]} actions
 */
export function heading(title, subtitle, ...actions) {
  return h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", {}, title), h("div", { class: "meta" }, subtitle)),
    h("div", { class: "actions" }, actions),
  );
}

/**
 * @param {Child} title
 * @param {Child[]} children
 */
export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);

/**
 * @param {IconName} picture
 * @param {string} title
 * @param {Child[]} advice
 */
export function empty(picture, title, ...advice) {
  return h("div", { class: "empty" }, icon(picture), h("h2", {}, title), note(advice));
}

/**
 * Labelled values. Those that are absent are left out.
 * @param {Record<string, Child>} values
 */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: "facts" },
    given.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]),
  );
}

/** @param {[label: string, value: number, href?: string][]} figures */
export function tiles(figures) {
  return h(
    "div",
    { class: "tiles" },
    figures.map(([label, value, href]) =>
      h(
        href ? "a" : "div",
        { class: "tile", href },
        h("span", { class: "muted" }, label),
        h("strong", {}, number(value)),
      ),
    ),
  );
}

/**
 * On a narrow screen, each row becomes a block.
 * @param {string[]} columns
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        columns.map((column) => h("th", { scope: "col" }, column)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((cells) =>
        h(
          "tr",
          {},
          cells.map((cell, index) => h("td", { "data-column": columns[index] }, cell)),
        ),
      ),
    ),
  );
}

/** @param {unknown} value */
export const json = (value) => h("pre", { tabindex: 0 }, lines(JSON.stringify(value, null, 2)));

/**
 * @param {string} summary
 * @param {Child[]} children
 */
export const folded = (summary, ...children) => h("details", {}, h("summary", {}, summary), children);

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);
