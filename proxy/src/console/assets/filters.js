// Controls whose values live in the address.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { parameters, setParameter } from "./router.js";
import { attempt } from "./widgets.js";

const TYPING_PAUSE_MS = 200;

/** @param {() => unknown} onchange */
export function filters(onchange) {
  let timer = 0;
  /**
   * @param {string} name
   * @param {string} value
   */
  function set(name, value, delay = 0) {
    setParameter(name, value);
    clearTimeout(timer);
    timer = setTimeout(() => attempt(onchange), delay);
  }

  /**
   * @param {string} name
   * @param {string} label
   */
  function text(name, label) {
    const input = h("input", { type: "search", name, placeholder: label, "aria-label": label, autocomplete: "off" });
    input.value = parameters()[name] ?? "";
    input.addEventListener("input", () => set(name, input.value.trim(), TYPING_PAUSE_MS));
    return input;
  }

  /**
   * @param {string} name
   * @param {string} label
   * @param {[value: string, label: string][]} options
   */
  function choice(name, label, options) {
    const current = parameters()[name] ?? "";
    const all = options.some(([value]) => value === current) ? options : [...options, [current, current]];
    const select = h(
      "select",
      { "aria-label": label },
      all.map(([value, shown]) => h("option", { value, selected: value === current }, shown)),
    );
    select.addEventListener("change", () => set(name, select.value));
    return select;
  }

  /**
   * @param {string} name
   * @param {string} label
   * @param {[value: string, label: string][]} options
   */
  function segments(name, label, options) {
    const current = parameters()[name] ?? "";
    return h(
      "div",
      { class: "segments", role: "radiogroup", "aria-label": label },
      options.map(([value, shown]) =>
        h(
          "label",
          {},
          h("input", { type: "radio", name, checked: value === current, onchange: () => set(name, value) }),
          shown,
        ),
      ),
    );
  }

  const search = () => h("div", { class: "search" }, icon("search"), text("q", "Search targets"));
  return { text, choice, segments, search };
}
