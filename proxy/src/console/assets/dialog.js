import { fill, h } from "./dom.js";
import { button, explain, notice } from "./widgets.js";

/** @import { Child } from "./types.js" */

/**
 * Shows a modal dialog. If the confirmed work fails, the dialog stays and says why.
 * @param {string} title
 * @param {Child} content
 * @param {{ label: string, work: () => Promise<unknown>, kind?: string }} [confirm]
 * @returns {Promise<boolean>} Whether the work was done.
 */
export function dialog(title, content, confirm) {
  return new Promise((resolve) => {
    const problem = h("div", { role: "alert" });
    /** @type {Promise<boolean>} */
    let outcome = Promise.resolve(false);
    const submit = async () => {
      outcome = Promise.resolve(confirm?.work()).then(
        () => true,
        (error) => {
          fill(problem, notice("refused", explain(error)));
          return false;
        },
      );
      if (await outcome) element.close();
    };
    const onclose = () => {
      element.remove();
      resolve(outcome);
    };
    /** @type {HTMLDialogElement} */
    const element = h(
      "dialog",
      { "aria-label": title, onclose },
      h("h2", { tabindex: -1, autofocus: true }, title),
      h("div", { class: "stack", tabindex: 0 }, content),
      problem,
      h(
        "div",
        { class: "actions" },
        button(confirm ? "Cancel" : "Close", () => element.close()),
        confirm && button(confirm.label, submit, { kind: `confirm ${confirm.kind ?? "primary"}`, hint: "Ctrl+Enter" }),
      ),
    );
    element.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) {
        event.preventDefault();
        element.querySelector(".confirm")?.dispatchEvent(new MouseEvent("click"));
      }
    });
    document.body.append(element);
    element.showModal();
  });
}
