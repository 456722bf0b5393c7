// The inbox's rows: kept in step with the server without losing the selection or the focus.

import { canAct } from "./api.js";
import { h } from "./dom.js";
import { ago, count, moment } from "./format.js";
import { badge } from "./widgets.js";

/** @import { Child, Group } from "./types.js" */
/** @typedef {{ group: Group, look: string, element: HTMLElement, box: HTMLInputElement, link: HTMLElement }} Row */

export class InboxList {
  element = h("ul", { class: "groups" });
  /** @type {Row[]} */
  #rows = [];
  /** @type {string | undefined} Where a range selected with Shift starts. */
  #anchor;
  #actions;
  #onselect;

  /**
   * @param {(group: Group) => Child} actions
   * @param {() => void} onselect
   */
  constructor(actions, onselect) {
    this.#actions = actions;
    this.#onselect = onselect;
  }

  get size() {
    return this.#rows.length;
  }

  get selected() {
    return this.#rows.filter((row) => row.box.checked).map((row) => row.group);
  }

  get focused() {
    return this.#rows[this.#cursor]?.group;
  }

  get #cursor() {
    return this.#rows.findIndex((row) => row.element.contains(document.activeElement));
  }

  /** @param {Group[]} groups */
  show(groups) {
    const { focused } = this;
    const cursor = this.#cursor;
    const before = new Map(this.#rows.map((row) => [row.group.id, row]));
    this.#rows = groups.map((group) => {
      const old = before.get(group.id);
      const look = JSON.stringify([group, ago(group.last)]);
      return old?.look === look ? old : this.#build(group, look, old?.box.checked ?? false);
    });
    const kept = new Set(this.#rows);
    for (const row of before.values()) if (!kept.has(row)) row.element.remove();
    let next = this.element.firstElementChild;
    for (const { element } of this.#rows) {
      if (element === next) next = element.nextElementSibling;
      else this.element.insertBefore(element, next);
    }
    if (focused && this.#cursor < 0) {
      const heir = this.#rows.find((row) => row.group.id === focused.id) ?? this.#rows[cursor] ?? this.#rows.at(-1);
      heir?.link.focus({ preventScroll: true });
    }
    this.#onselect();
  }

  /** @param {number} step */
  move(step) {
    this.#rows[Math.max(0, Math.min(this.size - 1, this.#cursor + step))]?.link.focus();
  }

  toggleFocused() {
    this.#rows[this.#cursor]?.box.click();
  }

  selectAll(isSelected = this.selected.length < this.size) {
    for (const row of this.#rows) row.box.checked = isSelected;
    this.#onselect();
  }

  /**
   * @param {string} id
   * @param {boolean} isSelected
   * @param {boolean} isRange
   */
  #select(id, isSelected, isRange) {
    const ends = [id, this.#anchor].map((end) => this.#rows.findIndex((row) => row.group.id === end));
    if (isRange && !ends.includes(-1)) {
      for (const row of this.#rows.slice(Math.min(...ends), Math.max(...ends) + 1)) row.box.checked = isSelected;
    }
    this.#anchor = id;
    this.#onselect();
  }

  /**
   * @param {Group} group
   * @param {string} look
   * @param {boolean} checked
   * @returns {Row}
   */
  #build(group, look, checked) {
    const box = h("input", {
      type: "checkbox",
      checked,
      disabled: !canAct(),
      "aria-label": `Select ${group.template}`,
    });
    box.addEventListener("click", (event) => this.#select(group.id, box.checked, event.shiftKey));
    const link = h("a", { class: "target", href: `/calls/${group.newest}` }, group.template);
    const muted = group.muted_until ? `Muted until ${moment(group.muted_until)}` : "Muted";
    const state = { new: null, returned: "Returned", acknowledged: "Acknowledged", muted }[group.state];
    const element = h(
      "li",
      {},
      box,
      badge(group.class),
      h(
        "div",
        { class: "what" },
        link,
        h(
          "div",
          { class: "meta" },
          h("strong", {}, group.agent),
          [group.code, group.rule].map((part) => part && h("span", {}, part)),
          state && h("em", {}, state),
        ),
      ),
      h(
        "div",
        { class: "volume" },
        h("a", { href: `/calls?group=${group.id}` }, count(group.calls, "call")),
        h("time", { datetime: group.last, title: `First seen ${moment(group.first)}` }, ago(group.last)),
      ),
      h("div", { class: "actions" }, this.#actions(group)),
    );
    return { group, look, element, box, link };
  }
}
