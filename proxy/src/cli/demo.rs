use std::process::ExitCode;

use anyhow::Result;

use super::{Format, exit};
use crate::demo::{self, Story};
use crate::terminal::say_json;

/// Shows one call allowed, one blocked, one caught lying and one undone; offline, in a scratch folder
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda demo")]
pub(super) struct Demo {
    #[command(flatten)]
    format: Format,
}

impl Demo {
    pub(super) fn run(self) -> Result<ExitCode> {
        let story = demo::run()?;
        if self.format.json {
            say_json(&story)?
        } else {
            narrate(&story)?
        }
        exit(story.status == "COMPLETED")
    }
}

fn narrate(story: &Story) -> Result<()> {
    let [first, written, restored] = &story.plan;
    let scenes = [
        "The agent reads its notes.".to_owned(),
        "It tries to delete them.".to_owned(),
        "It writes report.md, and the tool answers \"Successfully wrote the file\".".to_owned(),
        format!("It overwrites plan.md: \"{first}\" becomes \"{written}\""),
        format!("You run `veda undo`, and plan.md reads \"{restored}\""),
    ];
    for (number, (scene, call)) in (1..).zip(scenes.iter().zip(&story.calls)) {
        say!("{number}. {scene}\n   {}  {}", super::log::result(&call.record), call.record.target)?;
        call.reason.iter().try_for_each(|reason| say!("   {reason}"))?;
        for check in call.checks.iter().filter(|check| check.holds == Some(false)) {
            say!("   on the disk, {} is {}, not {}", check.path, check.actual, check.expected)?;
        }
        say!("")?;
    }
    let state = if story.chain_valid { "every seal and link verified" } else { "NOT INTACT" };
    Ok(say!(
        "The ledger holds {} records: {state}.\nNext: `veda run -- YOUR-AGENT`, or `veda connect` for an MCP client.",
        story.audit_rows
    )?)
}
