use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::{Format, exit};
use crate::environment::{Environment, usage};
use crate::license;
use crate::moment::{instant, moment};
use crate::terminal::{inert, say_json};

/// Issues and checks licence keys, under VEDA_LICENSE_SECRET; no feature depends on one
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  veda license issue --customer example --expires 2030-01-01")]
pub(super) enum License {
    /// Prints a new key
    #[command(after_help = "Example:\n  veda license issue --customer example --expires 2030-01-01")]
    Issue {
        #[arg(long, value_name = "ID")]
        customer: String,
        #[arg(long, value_name = "TIME", value_parser = |text: &str| instant(text).ok_or("write it like 2030-01-01"))]
        expires: Timestamp,
        #[arg(long, default_value = "pro")]
        plan: String,
        /// [default: a random one]
        #[arg(long)]
        id: Option<String>,
        /// Date it at this time
        #[arg(long, value_name = "TIME", value_parser = moment)]
        at: Option<Timestamp>,
        #[command(flatten)]
        format: Format,
    },
    /// Checks a key, and shows its claims
    #[command(after_help = "Example:\n  veda license verify \"$KEY\"")]
    Verify {
        /// [default: standard input]
        key: Option<String>,
        /// Judge its expiry as of this time
        #[arg(long, value_name = "TIME", value_parser = moment)]
        at: Option<Timestamp>,
        #[command(flatten)]
        format: Format,
    },
}

impl License {
    pub(super) fn run(self) -> Result<ExitCode> {
        let secret = Environment::read()?.license_secret.ok_or_else(|| usage!("set VEDA_LICENSE_SECRET"))?;
        match self {
            Self::Issue { customer, expires, plan, id, at, format } => {
                let license = license::License {
                    customer_id: customer,
                    expires_at: expires,
                    issued_at: Timestamp::from_second(at.unwrap_or_else(Timestamp::now).as_second())?,
                    license_id: id.unwrap_or_else(|| uuid::Uuid::new_v4().to_string()),
                    license_version: "v1".into(),
                    plan,
                };
                let key = license.to_key(&secret)?;
                if format.json {
                    say_json(&json!({ "key": key, "claims": license }))
                } else {
                    say!("{key}")
                }?;
                exit(true)
            }
            Self::Verify { key, at, format } => {
                let key = key.map_or_else(
                    || anyhow::Ok(String::from_utf8(super::handoff::read_input(None, 1 << 20)?)?),
                    Ok,
                )?;
                let read = license::License::from_key(&key, &secret, at.unwrap_or_else(Timestamp::now));
                match &read {
                    _ if format.json => say_json(
                        &json!({ "valid": read.is_ok(), "claims": read.as_ref().ok(), "reason": read.as_ref().err() }),
                    ),
                    Ok(found) => say!(
                        "valid: {} for {}, until {}",
                        inert(&found.plan),
                        inert(&found.customer_id),
                        found.expires_at
                    ),
                    Err(reason) => say!("NOT VALID: {reason}"),
                }?;
                exit(read.is_ok())
            }
        }
    }
}
