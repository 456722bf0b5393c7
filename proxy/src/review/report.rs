//! What a run or a task came to.

use anyhow::Result;
use serde::Serialize;

use super::{CallRecord, Filter, Group, Review, Subject};
use crate::records::operation;
use crate::store::{JobState, Store};

#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(crate) subject: Subject,
    pub(crate) allowed: u32,
    pub(crate) refused: u32,
    pub(crate) would_refuse: u32,
    pub(crate) refusals: Vec<Group>,
    pub(crate) pass: usize,
    pub(crate) fail: usize,
    pub(crate) inconclusive: usize,
    /// Writes whose verdict is not PASS.
    pub(crate) doubted: Vec<CallRecord>,
    pub(crate) undoable: usize,
    /// Writes that went out with no checkpoint, and did not plainly fail.
    pub(crate) irreversible: Vec<CallRecord>,
}

impl Report {
    pub(crate) fn new(review: &Review, store: &Store, subject: Subject) -> Result<Self> {
        let all = Filter::from(subject.clone());
        let refusals = review.groups(&Filter { is_refused: true, ..all.clone() })?;
        let decided = |decision: &str| -> u32 {
            refusals.iter().filter(|group| group.example.decision == decision).map(|group| group.calls).sum()
        };
        let writes = review.calls(&Filter { is_write: true, ..all.clone() })?;
        let judged =
            |verdict: &str| writes.iter().filter(|call| call.verdict.as_deref() == Some(verdict)).count();
        let jobs = store.jobs(&subject)?;
        let is_harmless = |job: &&crate::store::Job| job.is_reversible || job.state == JobState::Unchanged;
        let saved: std::collections::HashSet<_> =
            jobs.iter().filter(is_harmless).map(|job| job.call.to_string()).collect();
        let is_irreversible = |call: &&CallRecord| {
            let has_failed =
                call.outcome.as_deref() == Some("error") && call.status.is_none_or(|status| status < 500);
            call.was_sent()
                && !has_failed
                && !saved.contains(&call.call)
                && call.operation != operation::SESSION
        };
        Ok(Self {
            allowed: review.count(&all)? - refusals.iter().map(|group| group.calls).sum::<u32>(),
            refused: decided("refused") + decided("held"),
            would_refuse: decided("would_refuse"),
            pass: judged("PASS"),
            fail: judged("FAIL"),
            inconclusive: judged("INCONCLUSIVE"),
            doubted: writes
                .iter()
                .filter(|call| call.verdict.as_deref().is_some_and(|verdict| verdict != "PASS"))
                .cloned()
                .collect(),
            undoable: jobs
                .iter()
                .filter(|job| {
                    job.is_reversible && matches!(job.state, JobState::Undoable | JobState::Pending)
                })
                .count(),
            irreversible: writes.iter().filter(is_irreversible).cloned().collect(),
            refusals,
            subject,
        })
    }
}
