// How a call is shown, wherever it appears.

import { post } from "./api.js";
import { h } from "./dom.js";
import { words } from "./format.js";
import { render } from "./router.js";
import { refreshShell } from "./shell.js";
import { action, badge, json, note, table, toast, when } from "./widgets.js";

/** @import { Call, CallDetail } from "./types.js" */

export const APPROVALS = {
  open: "Not answered yet",
  approved: "Approved; the agent’s next try goes through",
  rejected: "Rejected",
  spent: "Approved, and used",
};

/** @param {{ call: string, target: string }} call */
export const callLink = (call) => h("a", { class: "target", href: `/calls/${call.call}` }, call.target);

/** @param {Call} call */
export function result(call) {
  const isTrouble = call.outcome === "error" || call.outcome === "unknown";
  return h(
    "span",
    { class: "badges" },
    badge(call.decision),
    isTrouble && badge("plain", call.status ? `Error ${call.status}` : `Outcome ${call.outcome}`),
    call.verdict && badge(call.verdict, call.verdict),
  );
}

/** @param {Call[]} calls */
export function callTable(calls) {
  return table(
    ["Time", "Agent", "Target", "Result"],
    calls.map((call) => [
      when(call.time),
      call.agent,
      [
        callLink(call),
        h(
          "div",
          { class: "meta" },
          [call.code, call.rule].map((part) => part && h("span", {}, part)),
        ),
      ],
      result(call),
    ]),
  );
}

/** @param {CallDetail} call */
export function argumentsOf(call) {
  if (call.args === null && call.query === null) return note("No arguments are on record for this call.");
  return [call.args !== null && json(call.args), call.query !== null && [note("Query"), json(call.query)]];
}

/** @param {CallDetail} call */
export function riskOf(call) {
  const reasons = call.risk_reasons.length > 0 && `: ${call.risk_reasons.join("; ")}`;
  return [`${words(call.risk_level)} (${call.risk})`, reasons];
}

/**
 * Reject and Approve, for a page that shows the call's arguments.
 * @param {CallDetail} call
 */
export function answers(call) {
  const answer = (/** @type {string} */ verb, /** @type {string} */ done) => async () => {
    await post(`/api/calls/${call.call}/${verb}`);
    toast(done);
    await Promise.all([render(), refreshShell()]);
  };
  return (
    call.approval === "open" && [
      action("Reject", answer("reject", "Rejected"), { icon: "cross" }),
      action("Approve", answer("approve", "Approved"), { kind: "primary", icon: "check" }),
    ]
  );
}
