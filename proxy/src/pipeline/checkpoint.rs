//! Saves what a reversible call will change, with the plan for reading it back.

use std::sync::Arc;

use super::Case;
use super::admit::Admitted;
use crate::blocking;
use crate::effects::{Guarded, Plan, files};
use crate::refusal::{Code, Refusal};
use crate::store::{Job, JobState};
use crate::upstream::Route;

pub(super) struct Checkpointed {
    pub(super) route: Option<Route>,
    pub(super) guarded: Option<Guarded>,
    _sealed: (),
}

pub(super) async fn checkpoint(case: &mut Case, admitted: Admitted) -> Result<Checkpointed, Refusal> {
    let Admitted { decided, locks, .. } = admitted;
    let mut guarded = None;
    if let Some(locks) = locks {
        match save(case).await {
            Ok(job) => guarded = Some(Guarded { job, locks }),
            Err(_) if decided.accepts_no_undo => case.effect = veda_policies::Effect::Irreversible,
            Err(refusal) => case.object(refusal)?,
        }
    }
    Ok(Checkpointed { route: decided.route, guarded, _sealed: () })
}

async fn save(case: &Case) -> Result<Job, Refusal> {
    let (intake, vault) = (&case.intake, case.gateway.home.vault());
    let (files, args) = (intake.files.clone(), intake.call.args.json().cloned().unwrap_or_default());
    let operation = intake.recognised.as_ref().map(|recognised| Arc::clone(&recognised.operation));
    let captured = blocking(move || {
        files::capture(&vault, &files, operation.as_ref().map_or(&[], |operation| &operation.expect), args)
    })
    .await;
    let plan = captured.map_err(|error| {
        use veda_checkpoint::Error::{Special, TooLarge};
        let code = if matches!(error.downcast_ref(), Some(Special(_) | TooLarge(_))) {
            Code::CheckpointUnavailable
        } else {
            Code::CheckpointFailed
        };
        code.because(format!("what this call would change cannot be saved: {error:#}"))
    })?;
    let job = Job {
        call: case.id,
        run: Arc::clone(&intake.call.run),
        agent: Arc::clone(&intake.call.agent),
        task: intake.task.clone(),
        target: case.target.clone(),
        undoes: None,
        state: JobState::Pending,
        plan: Plan::Files(plan),
    };
    let process = case.gateway.process.clone();
    Ok(case.gateway.store.run(move |store| store.add_job(&job, &process).map(|()| job)).await?)
}
