import { loadSession } from "./api.js";
import { fill, slot } from "./dom.js";
import { approvePage } from "./page-approve.js";
import { callPage } from "./page-call.js";
import { callsPage } from "./page-calls.js";
import { inboxPage } from "./page-inbox.js";
import { overviewPage } from "./page-overview.js";
import { runPage } from "./page-run.js";
import { runsPage } from "./page-runs.js";
import { route } from "./router.js";
import { buildShell, restoreTheme } from "./shell.js";
import { explain, heading } from "./widgets.js";

restoreTheme();
try {
  await loadSession();
  buildShell();
  await route({
    "/": inboxPage,
    "/calls": callsPage,
    "/calls/ID": callPage,
    "/runs": runsPage,
    "/runs/ID": runPage,
    "/overview": overviewPage,
    "/approve/ID": approvePage,
  });
} catch (error) {
  fill(slot("main"), heading("The console did not start", explain(error)));
}
