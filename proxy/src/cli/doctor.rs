use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::{Format, exit};
use crate::clients::checkup;
use crate::terminal::say_json;

/// Tries the HTTP clients on this machine, and says which would bypass or distrust the proxy
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda doctor")]
pub(super) struct Doctor {
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    pub(super) fn run(self) -> Result<ExitCode> {
        let findings = checkup::run()?;
        if self.format.json {
            say_json(&json!({ "clients": findings }))?;
        } else {
            for finding in &findings {
                say!(
                    "{}",
                    format!(
                        "{:<16} {:<14} {}",
                        finding.client,
                        finding.status.to_string().replace('_', " "),
                        finding.fix.unwrap_or_default()
                    )
                    .trim_end()
                )?;
            }
        }
        exit(findings.iter().all(|finding| finding.fix.is_none()))
    }
}
