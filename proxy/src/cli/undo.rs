use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use super::{Format, Places, confirm, exit, short};
use crate::effects::undo::{self, Step};
use crate::gateway::{Gateway, Threads};
use crate::review::{Report, Review};

use crate::terminal::{count, inert, say_json};

/// Takes back a call, a run or a task, newest first; stops at anything that has changed since
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda undo last --dry-run")]
pub(super) struct Undo {
    /// An id or the start of one, a task's name, or `last` for the newest run
    id: String,
    /// Show what would be done, with diffs, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Overwrite later changes too; they are checkpointed first
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Item {
    call: Uuid,
    target: String,
    steps: Vec<Step>,
    /// `planned`, `undone`, `stopped`, or `left` for what comes after a stop.
    result: &'static str,
    /// The undo's own call, which can be undone in turn.
    undo: Option<Uuid>,
    reason: Option<String>,
}

impl Undo {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        places.operator_setup("undo")?.run(Threads::One, async |gateway| {
            let result = self.undo(gateway).await;
            gateway.drain(Duration::from_secs(5)).await;
            result
        })
    }

    async fn undo(&self, gateway: &Arc<Gateway>) -> Result<ExitCode> {
        gateway.recover().await?;
        let review = Review::open(&gateway.home)?;
        let report = Report::new(&review, &gateway.store, review.resolve(&self.id)?)?;
        let jobs = undo::schedule(gateway, gateway.store.jobs(&report.subject)?).await?;
        let mut items = Vec::new();
        for (job, _) in &jobs {
            let steps = undo::preview(gateway, job, self.dry_run);
            let reason = steps.as_ref().err().map(|error| format!("{error:#}"));
            items.push(Item {
                call: job.call,
                target: job.target.clone(),
                steps: steps.unwrap_or_default(),
                result: "planned",
                undo: None,
                reason,
            });
        }
        if !self.dry_run && !self.yes && !items.is_empty() {
            items.iter().for_each(|item| tell!("{}", item.describe()));
            if !confirm(&format!("Undo {}?", count(items.len(), "call")))? {
                return exit(false);
            }
        }
        let (operator, mut has_stopped) = (undo::operator(gateway), false);
        for (item, (job, covered)) in items.iter_mut().zip(&jobs).filter(|_| !self.dry_run) {
            if has_stopped {
                item.result = "left";
                continue;
            }
            match undo::undo(gateway, &operator, job, covered, self.force).await {
                Ok(own) => {
                    (item.result, item.undo, item.reason) = (
                        "undone",
                        own.as_ref().map(|own| own.id),
                        own.and_then(|own| own.caveat).map(str::to_owned),
                    )
                }
                Err(error) => {
                    (item.result, item.reason, has_stopped) = ("stopped", Some(format!("{error:#}")), true)
                }
            }
        }
        if self.format.json {
            say_json(
                &json!({ "dry_run": self.dry_run, "run": operator.run, "calls": items, "irreversible": report.irreversible }),
            )?;
        } else {
            items.iter().try_for_each(|item| say!("{}", item.describe()))?;
            report.irreversible.iter().try_for_each(|call| {
                say!("cannot be undone  {}  {}", short(&call.call), inert(&call.target))
            })?;
            match items.iter().filter(|item| item.undo.is_some()).count() {
                0 if items.is_empty() => say!("nothing to undo")?,
                0 => {}
                undone => say!(
                    "{} undone and verified; `veda undo {}` takes this back",
                    count(undone, "call"),
                    short(&operator.run)
                )?,
            }
        }
        exit(self.dry_run || (!has_stopped && report.irreversible.is_empty()))
    }
}

impl Item {
    fn describe(&self) -> String {
        let mut lines =
            vec![format!("{}  {}  {}", self.result, short(&self.call.to_string()), inert(&self.target))];
        lines.extend(self.reason.iter().map(|reason| format!("  {}", inert(reason))));
        let steps = self.steps.iter().filter(|_| matches!(self.result, "planned" | "undone"));
        for step in steps.clone().take(MAX_STEPS_SHOWN) {
            lines.push(format!("  {} {}", step.action, inert(&step.path)));
            lines.extend(step.diff.iter().flat_map(|diff| diff.lines()).map(|line| format!("    {line}")));
        }
        lines.extend(
            steps
                .count()
                .checked_sub(MAX_STEPS_SHOWN + 1)
                .map(|more| format!("  and {} more; --json lists them", more + 1)),
        );
        lines.join("\n")
    }
}

const MAX_STEPS_SHOWN: usize = 200;
