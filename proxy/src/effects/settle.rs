//! Reads a write back and records its verdict, in its own process or in the one that outlives it.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use veda_ledger::{Entry, Status};
use veda_verdict::Verdict;
use veda_verifiers::Evidence;

use super::{Locks, Plan};
use crate::blocking;
use crate::gateway::Gateway;
use crate::records::{Detail, Outcome, Verified, event};
use crate::store::{Job, JobState};

/// A write that has been checkpointed, and holds its locks until it is settled.
pub(crate) struct Guarded {
    pub(crate) job: Job,
    pub(crate) locks: Locks,
}

impl Guarded {
    /// Files are read back before the agent gets its answer. Otherwise its own next edit could be
    /// taken for this call's, or be lost when this call is undone.
    pub(crate) async fn settle(self, outcome: Outcome) {
        let Self { job, locks } = self;
        let gateway = Arc::clone(&locks.gateway);
        if let Err(error) = blocking(move || settle(&gateway, job, Some(outcome))).await {
            tell!("veda: cannot settle a write: {error:#}");
        }
    }

    /// For a call that was never sent.
    pub(crate) async fn abandon(self) {
        let job = Job { state: JobState::Unchanged, ..self.job };
        let _ = self.locks.gateway.store.run(move |store| store.update_job(&job)).await;
    }
}

/// Settles the writes whose processes died before they could.
pub(crate) async fn settle_inherited(gateway: &Arc<Gateway>) -> Result<()> {
    let gateway = Arc::clone(gateway);
    blocking(move || {
        gateway.store.inherit(&gateway.process)?.into_iter().try_for_each(|job| settle(&gateway, job, None))
    })
    .await
}

/// `outcome` is absent where the call's own process did not live to see one.
fn settle(gateway: &Gateway, mut job: Job, outcome: Option<Outcome>) -> Result<()> {
    let Plan::Files(plan) = &mut job.plan;
    let mut evidence = plan
        .read_back(&gateway.home.vault())
        .unwrap_or_else(|error| Evidence::Unavailable { cause: format!("{error:#}") });
    let is_unchanged = matches!(evidence, Evidence::Witnessed { changed: false, .. });
    if outcome.is_none() && !is_unchanged && evidence.ruling().verdict() != Verdict::Pass {
        plan.is_doubtful = true;
        evidence = Evidence::Unavailable {
            cause:
                "veda stopped during this call, and the files have changed in some other way than it asked"
                    .into(),
        };
    }
    job.state = if is_unchanged { JobState::Unchanged } else { JobState::Undoable };
    // A tool that says it failed, and changed nothing, has claimed nothing to verify.
    if !(is_unchanged && outcome == Some(Outcome::Error)) {
        let _ = record_verdict(gateway, &job, evidence);
    }
    Ok(gateway.store.update_job(&job)?)
}

pub(super) fn record_verdict(gateway: &Gateway, job: &Job, evidence: Evidence) -> Result<Verdict> {
    let ruling = evidence.ruling();
    let metadata = Verified {
        confidence: ruling.confidence().map(|confidence| confidence.as_str()),
        evidence: gateway.keys.digest(&serde_json::to_vec(&evidence)?),
        verdict: ruling.verdict().as_str(),
    };
    let status = if ruling.verdict() == Verdict::Pass { Status::Success } else { Status::Failure };
    let time = veda_ledger::timestamp(Timestamp::now());
    let entry = Entry {
        agent: &job.agent,
        run: &job.run,
        call: Some(job.call),
        event: event::VERIFIED,
        status,
        time: &time,
        metadata,
    };
    gateway
        .ledger
        .append(&entry, Some(&Detail { evidence: Some(evidence), ..Detail::of(job.call) }))?
        .write()?;
    Ok(ruling.verdict())
}
