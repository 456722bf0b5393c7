//! A call's first record, which reaches the ledger before any byte reaches the tool.

use std::io;
use std::sync::Arc;

use jiff::Timestamp;
use uuid::Uuid;
use veda_handoff::Governance;
use veda_ledger::{Durability, Entry, Receipt, Status};
use veda_policies::Effect;

use super::checkpoint::Checkpointed;
use super::decide::Decided;
use super::{Caller, Case, Completion, Intake, screen, seal};
use crate::effects::Guarded;
use crate::fleet::Shipper;
use crate::gateway::Gateway;
use crate::records::{self, Decision, Detail, Intent, event};
use crate::redact;
use crate::refusal::{Code, Refusal};
use crate::store::Job;
use crate::upstream::Route;
use serde_json::Value;

pub(super) struct Recorded {
    pub(super) route: Option<Route>,
    pub(super) guarded: Option<Guarded>,
    _receipt: Receipt,
}

/// A write's intent is synced; a read's is handed to the kernel.
pub(super) async fn intent(case: &Case, checkpointed: Checkpointed) -> Result<Recorded, Refusal> {
    let Checkpointed { route, guarded, .. } = checkpointed;
    let kind = Kind::Allowed { job: guarded.as_ref().map(|guarded| &guarded.job), parent: None };
    match permit(case, kind).await {
        Ok(receipt) => Ok(Recorded { route, guarded, _receipt: receipt }),
        Err(refusal) => {
            if let Some(guarded) = guarded {
                guarded.abandon().await;
            }
            Err(refusal)
        }
    }
}

/// In a fleet, a write's intent is committed to the database too.
async fn permit(case: &Case, kind: Kind<'_>) -> Result<Receipt, Refusal> {
    let receipt = write(case, kind).await.map_err(|error| unavailable(&error))?;
    if case.effect != Effect::Read && case.gateway.shipper.is_some() {
        // The intent stands here, and will be shipped, so it needs its outcome.
        Box::pin(Shipper::commit(&case.gateway, receipt.place()))
            .await
            .inspect_err(|refusal| Completion::new(case).fail(refusal))?;
    }
    Ok(receipt)
}

pub(super) async fn plan(case: &Case, _: &Decided) -> Result<(), Refusal> {
    write(case, Kind::Planned).await.map(drop).map_err(|error| unavailable(&error))
}

/// The call is refused whether or not this can be recorded.
pub(super) async fn refusal(case: &Case, refusal: &Refusal) {
    if !case.is_recorded {
        let _ = write(case, Kind::Refused(refusal)).await;
    }
}

pub(super) async fn if_refused<T>(case: &Case, result: Result<T, Refusal>) -> Result<T, Refusal> {
    if let Err(refused) = &result {
        Box::pin(refusal(case, refused)).await;
    }
    result
}

/// A call that veda makes for an operator or on behalf of another call. No policy judges it.
pub(crate) struct OwnCall<'a> {
    pub(crate) id: Uuid,
    pub(crate) caller: Caller,
    pub(crate) operation: &'static str,
    pub(crate) effect: Effect,
    pub(crate) target: String,
    pub(crate) parent: Option<Uuid>,
    pub(crate) job: Option<&'a Job>,
}

pub(crate) async fn record_own(gateway: &Arc<Gateway>, own: OwnCall<'_>) -> Result<Completion, Refusal> {
    let mut intake = Intake::new(own.caller);
    (intake.call.operation, intake.call.effect, intake.description) =
        (own.operation.into(), own.effect, Some(own.target));
    let mut case = Case::open(Arc::clone(gateway), intake);
    case.id = own.id;
    case.gates =
        Governance { budget_cleared: true, legal_cleared: true, spe_chain_passed: true, zte_cleared: true };
    permit(&case, Kind::Allowed { job: own.job, parent: own.parent }).await?;
    Ok(Completion::new(&case))
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Allowed { job: Option<&'a Job>, parent: Option<Uuid> },
    Planned,
    Refused(&'a Refusal),
}

async fn write(case: &Case, kind: Kind<'_>) -> io::Result<Receipt> {
    let is_write = matches!(kind, Kind::Allowed { .. }) && case.effect != Effect::Read;
    append(case, kind)?.commit(if is_write { Durability::Synced } else { Durability::Written }).await
}

fn append(case: &Case, kind: Kind<'_>) -> io::Result<veda_ledger::Ticket> {
    let (gateway, call) = (&case.gateway, &case.intake.call);
    let passed = if case.overlooked.is_some() { Decision::WouldRefuse } else { Decision::Allowed };
    let (event, status, decision, objection, job, parent) = match kind {
        Kind::Allowed { job, parent } => {
            (event::ALLOWED, Status::Success, passed, case.overlooked.as_ref(), job, parent)
        }
        Kind::Planned => (event::PLANNED, Status::Success, passed, case.overlooked.as_ref(), None, None),
        Kind::Refused(refusal) => {
            let decision =
                if refusal.code == Code::ApprovalPending { Decision::Held } else { Decision::Refused };
            (event::REFUSED, Status::Blocked, decision, Some(refusal), None, None)
        }
    };
    let time = veda_ledger::timestamp(Timestamp::now());
    let (agent, run, id) = (&*call.agent, &*call.run, Some(case.id));
    if let Some(job) = job.filter(|job| job.is_reversible) {
        let metadata =
            records::Checkpointed { checkpoint: gateway.keys.digest(&serde_json::to_vec(&job.plan)?) };
        drop(gateway.ledger.append(
            &Entry { agent, run, call: id, event: event::CHECKPOINTED, status, time: &time, metadata },
            None::<&()>,
        )?);
    }
    gateway.metrics.count_call(
        decision.into(),
        case.effect.into(),
        objection.map_or("", |refusal| refusal.code.as_str()),
    );
    let mut id_text = Uuid::encode_buffer();
    let metadata = Intent {
        code: objection.map(|refusal| refusal.code.as_str()),
        decision,
        handoff: seal::seal(case, parent, case.id.hyphenated().encode_lower(&mut id_text), &time)?,
        trace: case.intake.trace.as_deref(),
        risk: Some(&case.risk).filter(|risk| risk.score > 0),
        rule: objection.and_then(|refusal| refusal.rule.as_deref()).or(case.rule.as_deref()),
    };
    gateway.ledger.append(
        &Entry { agent, run, call: id, event, status, time: &time, metadata },
        detail(case, objection).as_ref(),
    )
}

fn detail(case: &Case, objection: Option<&Refusal>) -> Option<Detail> {
    let call = &case.intake.call;
    let detail = Detail {
        args: call.args.json().map(|args| screen::conceal(case, args)),
        query: call.http.as_ref().filter(|http| http.query.is_some()).map(|http| {
            screen::conceal(case, &http.query_pairs().map(|(name, text)| (name, Value::from(text))).collect())
        }),
        reason: objection.map(|refusal| redact::text(redact::start_of(&refusal.detail, 4096)).into_owned()),
        presented: case
            .presented
            .as_ref()
            .map(|envelope| screen::conceal(case, &envelope.clone().into_value())),
        change: case.change.clone(),
        approval_key: case.approval_key.clone().filter(|_| objection.is_some()),
        ..Detail::of(case.id)
    };
    (detail.args.is_some() || detail.query.is_some() || detail.reason.is_some() || detail.presented.is_some())
        .then_some(detail)
}

fn unavailable(error: &io::Error) -> Refusal {
    Code::LedgerUnavailable.because(format!("the call cannot be recorded: {error}"))
}
