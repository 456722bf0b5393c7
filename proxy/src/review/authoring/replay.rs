//! Which recorded calls a draft would decide differently.

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::trial::{Judged, Trial, judge};
use crate::config::Config;
use crate::records::operation;
use crate::redact;
use crate::review::{CallRecord, Filter, Review};

#[derive(Default, Serialize)]
pub(crate) struct Replay {
    pub(crate) examined: usize,
    /// Those that the draft judges by something that is not on record.
    pub(crate) unknown: usize,
    pub(crate) changed: usize,
    pub(crate) changes: Vec<Change>,
}

#[derive(Serialize)]
pub(crate) struct Change {
    pub(crate) call: String,
    pub(crate) agent: String,
    pub(crate) target: String,
    pub(crate) was: String,
    pub(crate) now: String,
    pub(crate) code: Option<String>,
    pub(crate) rule: Option<String>,
}

impl Review {
    /// Against what was recorded or, given a `baseline`, against what that would decide. Lists the first `most` changes.
    pub(crate) fn replay(
        &self,
        draft: &Arc<Config>,
        baseline: Option<&Arc<Config>>,
        filter: &Filter,
        most: usize,
    ) -> Result<Replay> {
        let mut replay = Replay::default();
        self.judge_each(
            &[Some(draft), baseline].into_iter().flatten().collect::<Vec<_>>(),
            filter,
            |call, judged| {
                let (Some(now), was) =
                    (judged.first(), judged.get(1).map_or(recorded(call, draft), |was| Some(&was.decision)))
                else {
                    replay.unknown += 1;
                    return;
                };
                replay.examined += usize::from(was.is_some());
                if let Some(was) = was.filter(|was| **was != now.decision) {
                    replay.changed += 1;
                    replay.changes.extend((replay.changes.len() < most).then(|| Change {
                        call: call.call.clone(),
                        agent: call.agent.clone(),
                        target: call.target.clone(),
                        was: was.to_owned(),
                        now: now.decision.clone(),
                        code: now.code.clone(),
                        rule: now.rule.clone(),
                    }));
                }
            },
        )?;
        Ok(replay)
    }

    /// Shows `visit` each agent's call with what each of `configs` makes of it; with nothing, where that cannot be told.
    pub(super) fn judge_each(
        &self,
        configs: &[&Arc<Config>],
        filter: &Filter,
        mut visit: impl FnMut(&CallRecord, &[Judged]),
    ) -> Result<()> {
        // Most calls repeat, and most are decided without their arguments.
        let (mut known, mut in_need) =
            (foldhash::HashMap::<Trial, Option<Vec<Judged>>>::default(), Vec::new());
        let with_details = |calls: &mut Vec<CallRecord>, visit: &mut dyn FnMut(&CallRecord, &[Judged])| {
            let details = self.details(calls)?;
            for call in calls.drain(..) {
                let detail = details.get(&call.call.parse()?);
                let trial = Trial::of(&call, detail);
                let judged = configs.iter().map(|config| {
                    let intake = trial.intake(config).ok()?;
                    let may_have_had_args =
                        intake.call.http.as_ref().is_some_and(|http| !http.method.is_safe())
                            || intake.shell.is_some()
                            || intake.call.tool().is_some();
                    let reads = |name| config.policy.conditions_read(&intake.call, Some(name));
                    let lacks_args = trial.args.as_ref().map_or(may_have_had_args, redact::is_partial);
                    let lacks_query = intake.call.http.is_some()
                        && detail.is_none_or(|detail| detail.query.as_ref().is_some_and(redact::is_partial));
                    let is_unknown =
                        reads("headers") || (lacks_args && reads("args")) || (lacks_query && reads("query"));
                    (!is_unknown).then(|| judge(intake))
                });
                visit(&call, &judged.collect::<Option<Vec<_>>>().unwrap_or_default());
            }
            anyhow::Ok(())
        };
        self.each_call(filter, |call| {
            if call.operation == operation::UNDO {
                return Ok(());
            }
            if known.len() >= BATCH {
                known.clear();
            }
            let judged = known.entry(Trial::of(&call, None)).or_insert_with_key(|trial| {
                let Ok(intakes) =
                    configs.iter().map(|config| trial.intake(config)).collect::<Result<Vec<_>>>()
                else {
                    return Some(Vec::new());
                };
                let needs_more = call.operation == operation::SHELL
                    || intakes.iter().any(|intake| {
                        intake.caller.config.policy.conditions_read(&intake.call, None)
                            || intake.call.tool().is_some()
                    });
                (!needs_more).then(|| intakes.into_iter().map(judge).collect())
            });
            match judged {
                Some(judged) => visit(&call, judged),
                None => in_need.push(call),
            }
            if in_need.len() >= BATCH { with_details(&mut in_need, &mut visit) } else { Ok(()) }
        })?;
        with_details(&mut in_need, &mut visit)
    }
}

/// What the rules said of it at the time. Nothing, where a person or another gate had the last word.
fn recorded<'a>(call: &'a CallRecord, config: &Config) -> Option<&'a str> {
    let is_gate = |name: &str| {
        name == "self-protection"
            || config.detectors.has_class(name)
            || config.policy.all_budgets().iter().any(|budget| *budget.name == *name)
    };
    match call.code.as_deref().filter(|_| call.decision != "allowed") {
        _ if call.approver.is_some() || call.rule.as_deref().is_some_and(is_gate) => None,
        None => Some("allowed"),
        Some("APPROVAL_PENDING") => Some("held"),
        Some("NO_MATCHING_RULE" | "POLICY_DENIED" | "POLICY_ERROR" | "CHECKPOINT_UNAVAILABLE") => {
            Some("refused")
        }
        Some(code) => code.starts_with("SHELL_").then_some("refused"),
    }
}

const BATCH: usize = 100_000;
