use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{Format, Places};
use crate::environment::usage;
use crate::gateway::Threads;
use crate::records::{Act, event};
use crate::review::{Review, Subject};
use crate::store::ToolChange;
use crate::terminal::{inert, say_json};
use crate::watch::POLL_INTERVAL;

/// Shows how a tool's definition has changed, and accepts the new one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda approve 4f1c2a9e --dry-run")]
pub(super) struct Approve {
    /// A call that got TOOL_CHANGED, or the tool as SERVER/TOOL
    id: String,
    /// Only show it
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

impl Approve {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        places.operator_setup("approve")?.run(Threads::One, async |gateway| {
            let (review, changes) = (Review::open(&gateway.home)?, gateway.store.tool_changes()?);
            let change = match changes.iter().find(|change| change.name() == self.id) {
                Some(change) => change,
                None => {
                    let Subject::Call(call) = review.resolve(&self.id)? else { bail!(usage!("`{}` is not a call", self.id)) };
                    let refused_for = review.call(call)?.change;
                    let change = changes.iter().find(|change| Some(change.id()) == refused_for);
                    change.ok_or_else(|| anyhow::anyhow!("no change waits for this call: it was refused for another reason, or the tool was approved or has changed again"))?
                }
            };
            let diff = diff(change)?;
            if !self.dry_run {
                ensure!(gateway.store.accept_tool(change)?, "the tool has just changed again");
                let operator = crate::environment::operator_name();
                gateway.note(event::TOOL_ACCEPTED, &operator, &gateway.process, Act { by: Some(&operator), subject: Some(&change.name()), ..Act::default() })?;
                tokio::time::sleep(POLL_INTERVAL * 5 / 4).await;
            }
            if self.format.json {
                say_json(&json!({ "server": change.server, "tool": change.tool, "diff": diff, "approved": !self.dry_run }))?;
            } else {
                say!("{diff}\n{} {}", if self.dry_run { "not approved yet:" } else { "approved" }, inert(&change.name()))?;
            }
            Ok(ExitCode::SUCCESS)
        })
    }
}

fn diff(change: &ToolChange) -> Result<String> {
    let readable =
        |definition: &str| anyhow::Ok(format!("{:#}\n", serde_json::from_str::<Value>(definition)?));
    let (pinned, offered) = (readable(&change.pinned)?, readable(&change.offered)?);
    Ok(similar::TextDiff::from_lines(&pinned, &offered)
        .unified_diff()
        .header("pinned", "offered")
        .to_string())
}
