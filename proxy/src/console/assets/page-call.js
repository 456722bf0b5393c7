import { address, get } from "./api.js";
import { APPROVALS, answers, argumentsOf, callTable, result, riskOf } from "./call-parts.js";
import { fill, h } from "./dom.js";
import { capital, short, words } from "./format.js";
import { icon } from "./icons.js";
import { steps, undoButton } from "./undo.js";
import { badge, card, code, explain, facts, folded, heading, json, note, notice, table, when } from "./widgets.js";

/** @import { CallDetail, Page, Undo } from "./types.js" */

const STAGE_ICONS = /** @type {const} */ ({ passed: "check", stopped: "cross", skipped: "dash" });

/** @param {CallDetail} call */
function summary(call) {
  return card(
    "Decision",
    facts({
      Rule: call.rule && code(call.rule),
      Code: call.code && h("a", { href: address("/calls", { code: call.code }) }, code(call.code)),
      Reason: call.reason,
      Approval: call.approval && APPROVALS[call.approval],
      Operation: [code(call.operation), ` (${call.effect})`],
      Risk: riskOf(call),
      Outcome: call.outcome && [call.outcome, call.status !== null && ` (${call.status})`],
      Undo: call.undo === "undone" && badge("undone"),
      Agent: h("a", { href: address("/calls", { agent: call.agent }) }, call.agent),
      Task: call.task,
      Run: h("a", { href: `/runs/${encodeURIComponent(call.run)}` }, code(short(call.run))),
      "On behalf of": call.parent && h("a", { href: `/calls/${call.parent}` }, code(short(call.parent))),
      Id: code(call.call),
    }),
  );
}

/** @param {CallDetail} call */
function stages(call) {
  return card(
    "Stages",
    h(
      "ol",
      { class: "stages" },
      call.stages.map((stage) =>
        h(
          "li",
          { class: stage.result },
          h("span", { class: "mark", role: "img", "aria-label": stage.result }, icon(STAGE_ICONS[stage.result])),
          h("div", {}, h("strong", {}, capital(stage.name)), stage.detail && note(stage.detail)),
        ),
      ),
    ),
  );
}

/** @param {CallDetail} call */
function evidence(call) {
  if (!call.verdict) return null;
  const value = (/** @type {unknown} */ found) => code(JSON.stringify(found));
  return card(
    ["Evidence", badge(call.verdict, [call.verdict, call.confidence].filter(Boolean).join(" · "))],
    call.checks.length > 0 &&
      table(
        ["Field", "Expected", "Actual", "Holds"],
        call.checks.map((check) => [
          code(check.path),
          [h("span", { class: "muted" }, `${words(check.predicate).toLowerCase()} `), value(check.expected)],
          value(check.actual),
          check.holds === null
            ? badge("inconclusive", "Unknown")
            : check.holds
              ? badge("pass", "Yes")
              : badge("fail", "No"),
        ]),
      ),
    call.evidence === null
      ? note("The evidence is no longer kept.")
      : folded("All that was read back", json(call.evidence)),
  );
}

/** @param {CallDetail} call */
function checkpoint(call) {
  const changes = h("div", { class: "stack" }, note("Comparing…"));
  get(`/api/undo/${call.call}`).then(
    (/** @type {Undo} */ undo) => fill(changes, note("What an undo would change:"), undo.calls.map(steps)),
    (error) => fill(changes, notice("refused", explain(error))),
  );
  return card("Checkpoint", changes);
}

/** @param {CallDetail} call */
function envelope(call) {
  const seal = (/** @type {string} */ name, /** @type {boolean} */ holds) =>
    holds ? badge("intact", `${name} valid`) : badge("tampered", `${name} does not match`);
  return card(
    [
      "Envelope",
      call.seals &&
        h("span", { class: "badges" }, seal("Signature", call.seals.signature), seal("HMAC", call.seals.hmac)),
    ],
    call.handoff !== null && folded("Sealed by veda", json(call.handoff)),
    call.presented !== null && folded("Presented by the agent", json(call.presented)),
    folded(`Ledger records (${call.spans.length})`, json(call.spans)),
  );
}

/** @type {Page} */
export async function callPage({ id }) {
  /** @type {CallDetail} */
  const call = await get(`/api/calls/${id}`);
  return {
    title: `Call ${short(call.call)}`,
    content: [
      heading(
        code(call.target),
        [result(call), when(call.time)],
        answers(call),
        call.can_be_undone && undoButton(call.call, "call"),
      ),
      call.flagged && notice("held", icon("alert"), `The tool’s result holds ${call.flagged}.`),
      h(
        "div",
        { class: "columns" },
        h(
          "div",
          { class: "stack" },
          summary(call),
          card("Arguments", argumentsOf(call)),
          evidence(call),
          call.can_be_undone && checkpoint(call),
          call.children.length > 0 && card("Requests that veda made for this call", callTable(call.children)),
          envelope(call),
        ),
        stages(call),
      ),
    ],
  };
}
