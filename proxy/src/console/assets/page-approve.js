import { canAct, get, poll } from "./api.js";
import { APPROVALS, answers, argumentsOf, riskOf } from "./call-parts.js";
import { h } from "./dom.js";
import { render } from "./router.js";
import { card, code, facts, heading, note, notice, when } from "./widgets.js";

/** @import { CallDetail, Page } from "./types.js" */

/** @param {CallDetail} call */
function state({ approval }) {
  if (approval === "open")
    return !canAct() && notice("held", "You are signed in as a viewer. An approver must answer this call.");
  if (approval === null) return notice("plain", "This call is not waiting for an answer.");
  return notice(approval === "spent" ? "approved" : approval, APPROVALS[approval]);
}

/** @type {Page} */
export async function approvePage({ id, signal }) {
  /** @type {() => Promise<CallDetail>} */
  const load = () => get(`/api/calls/${id}`);
  const call = await load();
  const isOpen = call.approval === "open";
  if (isOpen || call.approval === "approved") {
    void poll(2, async () => (await load()).approval !== call.approval && !signal.aborted && render(), signal);
  }
  return {
    title: "Approval",
    content: h(
      "div",
      { class: "approval stack" },
      heading(isOpen ? "Approve this call?" : "Approval", when(call.time)),
      state(call),
      card(
        code(call.target),
        facts({
          Agent: call.agent,
          Task: call.task,
          Rule: call.rule,
          Reason: call.reason,
          Effect: call.effect === "irreversible" ? h("strong", {}, "Cannot be undone") : call.effect,
          Risk: riskOf(call),
        }),
      ),
      card("Arguments", argumentsOf(call)),
      note(
        "An approval serves once, for exactly these arguments. ",
        h("a", { href: `/calls/${call.call}` }, "See the call in full"),
      ),
      h("div", { class: "answers" }, answers(call)),
    ),
  };
}
