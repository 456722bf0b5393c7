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
        let loaded = location.load();
        if let (true, Some(mistakes)) =
            (format.json, loaded.as_ref().err().and_then(|error| error.downcast_ref::<Mistakes>()))
        {
            say_json(&json!({ "valid": false, "mistakes": mistakes.to_json() }))?;
        }
        let config = loaded?;
        let (rules, limits) = (config.policy.rule_count(), config.policy.limit_count());
        if format.json {
            say_json(&json!({ "valid": true, "mistakes": [], "rules": rules, "limits": limits }))?;
        } else {
            say!(
                "{}: {} and {}, no mistakes",
                location.describe(),
                count(rules, "rule"),
                count(limits, "limit")
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
