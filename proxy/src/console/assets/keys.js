// Keyboard shortcuts.

import { dialog } from "./dialog.js";
import { h } from "./dom.js";
import { attempt } from "./widgets.js";

/** @type {Record<string, [keys: string, effect: string][]>} */
const HELP = {
  Anywhere: [
    ["1 2 3 4", "Inbox, Calls, Runs, Overview"],
    ["/", "Search"],
    ["Ctrl+Enter", "Confirm a dialog"],
    ["?", "This list"],
  ],
  "In the inbox": [
    ["j k", "Next and previous group"],
    ["Enter", "Open its newest call"],
    ["x", "Select it"],
    ["*", "Select all, or none"],
    ["a", "Approve"],
    ["r", "Reject"],
    ["e", "Acknowledge"],
    ["m", "Mute"],
    ["n", "Make a rule"],
  ],
};

/**
 * Binds keys, which rest while a dialog is open or a field is being typed in.
 * @param {Record<string, () => unknown>} bindings
 * @param {AbortSignal} [signal]
 */
export function bind(bindings, signal) {
  let isBusy = false;
  const listener = async (/** @type {KeyboardEvent} */ event) => {
    const work = bindings[event.key];
    const isTyping = document.activeElement?.matches("textarea, select, input:not([type=checkbox], [type=radio])");
    if (!work || isBusy || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
    if (document.querySelector("dialog[open]")) return;
    event.preventDefault();
    isBusy = true;
    await attempt(work);
    isBusy = false;
  };
  addEventListener("keydown", listener, { signal });
}

export function showKeys() {
  return dialog(
    "Keyboard shortcuts",
    Object.entries(HELP).map(([place, rows]) => [
      h("h3", {}, place),
      h(
        "dl",
        { class: "facts" },
        rows.map(([keys, effect]) => [
          h(
            "dt",
            {},
            keys.split(" ").map((key) => h("kbd", {}, key)),
          ),
          h("dd", {}, effect),
        ]),
      ),
    ]),
  );
}
