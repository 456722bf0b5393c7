use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::{Format, Places};
use crate::config::{Location, Mistakes};
use crate::terminal::{count, say_json};

/// Works with the configuration's rules
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  veda policy check")]
pub(super) enum Policy {
    /// Checks a configuration, and shows each mistake with its line and likely fix
    #[command(after_help = "Example:\n  veda policy check draft.toml")]
    Check {
        /// [default: the configuration in force]
        file: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
}

impl Policy {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let Self::Check { file, format } = self;
        let location = file.map_or_else(|| places.location(), |file| Location::new(Some(&file)))?;
        let config = location.load().inspect_err(|error| report_mistakes(error, &format))?;
        let budgets = config.policy.budget_count();
        let (rules, limits) = (config.policy.rule_count(), config.policy.limit_count());
        if format.json {
            say_json(
                &json!({ "valid": true, "mistakes": [], "rules": rules, "limits": limits, "budgets": budgets }),
            )?;
        } else {
            say!(
                "{}: {}, {} and {}, no mistakes",
                location.describe(),
                count(rules, "rule"),
                count(limits, "limit"),
                count(budgets, "budget")
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// For a program that asked for JSON. People get them with the error.
pub(super) fn report_mistakes(error: &anyhow::Error, format: &Format) {
    if let Some(mistakes) = error.downcast_ref::<Mistakes>().filter(|_| format.json) {
        let _ = say_json(&json!({ "valid": false, "mistakes": mistakes.to_json() }));
    }
}
