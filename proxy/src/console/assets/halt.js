// The kill switch.

import { post } from "./api.js";
import { dialog } from "./dialog.js";
import { h } from "./dom.js";
import { render } from "./router.js";
import { refreshShell } from "./shell.js";
import { action, badge, card, field, note, notice, toast, when } from "./widgets.js";

const EVERY_AGENT = "*";

/** @param {string} message */
function announce(message) {
  toast(message);
  return Promise.all([render(), refreshShell()]);
}

async function halt() {
  const agent = h("input", { type: "text", placeholder: "Every agent", autocomplete: "off" });
  const work = () => post("/api/halt", { agent: agent.value.trim() || undefined });
  const content = [
    note("Calls are refused, in every process, until someone resumes."),
    field("Only this agent", agent),
  ];
  if (await dialog("Halt agents?", content, { label: "Halt", kind: "danger", work })) await announce("Halted");
}

/** @param {string} agent */
async function resume(agent) {
  await post("/api/resume", agent === EVERY_AGENT ? {} : { agent });
  await announce("Resumed");
}

/** @param {import("./types.js").Status["halts"]} halts */
export function killSwitch(halts) {
  return card(
    ["Kill switch", halts.length ? badge("stopped", "On") : badge("plain", "Off")],
    halts.length === 0 && note("Refuses every call from one agent or from all of them, in every process."),
    halts.map(({ agent, by, since }) =>
      notice(
        "stopped",
        h(
          "span",
          {},
          h("strong", {}, agent === EVERY_AGENT ? "Every agent" : agent),
          ` halted by ${by}, `,
          when(since),
        ),
        action("Resume", () => resume(agent)),
      ),
    ),
    halts.every(({ agent }) => agent !== EVERY_AGENT) &&
      h("div", { class: "actions" }, action("Halt agents", halt, { kind: "danger", icon: "halt" })),
  );
}
