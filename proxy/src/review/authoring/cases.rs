//! A file of calls, each with what the rules should make of it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use veda_policies::Mistake;

use super::{Judged, Trial};
use crate::config::{Config, Location, Mistakes};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cases {
    case: Vec<Case>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: Option<String>,
    agent: Option<String>,
    call: String,
    operation: Option<String>,
    risk: Option<u8>,
    expect: toml::Spanned<String>,
    code: Option<String>,
    rule: Option<String>,
    /// For arguments that TOML cannot hold.
    args_json: Option<toml::Spanned<String>>,
    args: Option<Value>,
}

#[derive(Clone, Copy, strum::EnumString, strum::VariantNames, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Expected {
    Allowed,
    Held,
    Refused,
}

#[derive(Serialize)]
pub(crate) struct Tested {
    pub(crate) name: String,
    pub(crate) passed: bool,
    pub(crate) expected: String,
    pub(crate) found: Judged,
}

impl Cases {
    pub(crate) fn run(path: &Path, config: &Arc<Config>) -> Result<Vec<Tested>> {
        let text = Location::new(Some(path))?.read()?;
        let report = |mistake| Mistakes::new(path, &text, vec![mistake]);
        let test = |case: Case| {
            let decision: &str =
                veda_policies::section::word::<Expected>(&case.expect, "decision").map_err(report)?.into();
            let agent = case.agent.unwrap_or_else(|| "default".into());
            let json = case.args_json.map(|json| {
                serde_json::from_str(json.get_ref())
                    .map_err(|error| report(Mistake::new(json.span(), format!("this is not JSON: {error}"))))
            });
            let trial = Trial {
                agent,
                target: case.call.clone(),
                operation: case.operation,
                args: json.transpose()?.or(case.args),
                risk: case.risk.unwrap_or_default(),
            };
            let (found, code) = (trial.judge(config)?, case.code.map(|code| code.to_uppercase()));
            let passed = found.decision == decision
                && (code.is_none() || code == found.code)
                && (case.rule.is_none() || case.rule == found.rule);
            let expected = [Some(decision.to_owned()), code, case.rule.map(|rule| format!("by {rule}"))];
            Ok(Tested {
                name: case.name.unwrap_or(case.call),
                passed,
                expected: expected.into_iter().flatten().collect::<Vec<_>>().join(" "),
                found,
            })
        };
        toml::from_str::<Self>(&text)
            .map_err(|error| report(error.into()))?
            .case
            .into_iter()
            .map(test)
            .collect()
    }

    /// A `[[case]]` section that expects what the rules make of `trial` now.
    pub(crate) fn section_for(trial: Trial, config: &Arc<Config>) -> Result<String> {
        let Judged { decision, code, .. } = trial.judge(config)?;
        let Trial { agent, target, operation, mut args, risk } = trial;
        // TOML has no null, and no number past 63 bits.
        let args_json = args
            .take_if(|args| toml::Value::try_from(&*args).is_err())
            .map(|args| toml::Spanned::new(0..0, args.to_string()));
        let (expect, risk) = (toml::Spanned::new(0..0, decision), Some(risk).filter(|risk| *risk > 0));
        let case = Case {
            name: None,
            agent: Some(agent),
            call: target,
            operation,
            risk,
            expect,
            code,
            rule: None,
            args_json,
            args,
        };
        Ok(toml::to_string(&Self { case: vec![case] })?)
    }
}
