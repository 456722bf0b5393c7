//! Takes calls back. Each undo is a call of its own: checkpointed, recorded, verified and undoable.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;
use veda_checkpoint::{Snapshot, Vault, changes};
use veda_policies::Effect;
use veda_verdict::Verdict;
use veda_verifiers::{Evidence, Expectation};

use super::files::{FilePlan, Saved};
use super::settle::record_verdict;
use super::{Locks, Plan};
use crate::blocking;
use crate::gateway::Gateway;
use crate::pipeline::{Caller, OwnCall, record_own};
use crate::records::{Outcome, operation};
use crate::store::{Job, JobState};

/// What undoing a call does to one path.
#[derive(Serialize)]
pub(crate) struct Step {
    pub(crate) action: &'static str,
    pub(crate) path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) diff: Option<String>,
}

pub(crate) fn preview(vault: &Vault, job: &Job, with_diffs: bool) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for Span { before, after, .. } in spans(vault, job, true)? {
        steps.extend(changes(&before, &after).iter().map(|change| Step {
            action: if change.before.is_some() { "restore" } else { "remove" },
            path: change.path.to_string_lossy().into_owned(),
            diff: with_diffs.then(|| change.undo_diff(vault)).flatten(),
        }));
    }
    Ok(steps)
}

/// The person at this terminal, with a run of their own for what they undo.
pub(crate) fn operator(gateway: &Gateway) -> Caller {
    Caller {
        config: gateway.config.load_full(),
        agent: crate::environment::operator_name().into(),
        run: Uuid::new_v4().to_string().into(),
    }
}

/// Undoes one call for `operator`, and returns the undo's own id, or nothing if there was nothing
/// left to do. With `force`, later changes to the same files go too; they are saved first.
pub(crate) async fn undo(
    gateway: &Arc<Gateway>,
    operator: &Caller,
    job: &Job,
    force: bool,
) -> Result<Option<Uuid>> {
    let (id, vault) = (Uuid::new_v4(), gateway.home.vault());
    let Plan::Files(plan) = &job.plan;
    let roots =
        plan.saved.iter().map(|file| Ok(vault.load(file.before)?.root().to_string_lossy().into_owned()));
    let _locks = Locks::acquire(gateway, id, roots.collect::<Result<_>>()?).await?;

    let (shared, caller, call) = (Arc::clone(gateway), operator.clone(), job.call);
    let Some((mut own, spans)) = blocking(move || prepare(&shared, &caller, id, call, force)).await? else {
        return Ok(None);
    };
    let call = OwnCall {
        id,
        caller: operator.clone(),
        operation: operation::UNDO,
        effect: Effect::Reversible,
        target: own.target.clone(),
        parent: own.undoes,
        job: Some(&own),
    };
    let mut completion = record_own(gateway, call).await?;

    let (gateway, undone) = (Arc::clone(gateway), job.call);
    blocking(move || {
        // What must come back goes first, so that a failure never leaves a moved file in neither place.
        let mut ordered: Vec<_> = spans.iter().collect();
        ordered.sort_by_key(|(span, _)| span.before.iter().next().is_none());
        let restored = ordered
            .iter()
            .try_for_each(|(span, now)| vault.restore(&span.before, &span.after, &now.again()?));
        completion.outcome = if restored.is_ok() { Outcome::Ok } else { Outcome::Error };
        completion.record();

        let Plan::Files(plan) = &mut own.plan;
        let changed = matches!(plan.read_back(&vault)?, Evidence::Witnessed { changed: true, .. });
        let mut differing = Vec::new();
        for (span, now) in &spans {
            differing.extend(
                now.again()?
                    .unrestored(&span.before, &span.after)
                    .map(|path| path.to_string_lossy().into_owned()),
            );
        }
        let expect = vec![Expectation::equals("/not_restored".into(), json!([]))];
        let verdict = record_verdict(
            &gateway,
            &own,
            Evidence::Witnessed { expect, after: json!({ "not_restored": differing }), changed },
        )?;
        own.state = if changed { JobState::Undoable } else { JobState::Unchanged };
        gateway.store.update_job(&own)?;
        restored?;
        ensure!(verdict == Verdict::Pass, "{} did not read back as it was", differing.join(", "));
        gateway.store.mark_undone(undone)?;
        Ok(Some(id))
    })
    .await
}

/// What one call did to one root.
struct Span {
    name: String,
    path: PathBuf,
    before: Snapshot,
    after: Snapshot,
}

fn spans(vault: &Vault, job: &Job, may_look: bool) -> Result<Vec<Span>> {
    let Plan::Files(plan) = &job.plan;
    let load = |file: &Saved| {
        let before = vault.load(file.before)?;
        let after = match file.after {
            Some(after) => vault.load(after)?,
            None if may_look => before.again()?,
            None => bail!(
                "what this call did could not be read back; `--force` restores what was there before it"
            ),
        };
        Ok(Span { name: file.name.clone(), path: file.path.clone(), before, after })
    };
    plan.saved.iter().map(load).collect()
}

/// The undo's own job, and each span with the state that it is in now.
type Prepared = (Job, Vec<(Span, Snapshot)>);

/// Under the locks: checks that nothing has changed since, and checkpoints the present state.
fn prepare(
    gateway: &Gateway,
    operator: &Caller,
    id: Uuid,
    call: Uuid,
    force: bool,
) -> Result<Option<Prepared>> {
    let vault = gateway.home.vault();
    let job = gateway.store.job(call)?.context("its checkpoint is gone")?;
    if matches!(job.state, JobState::Unchanged | JobState::Undone) {
        return Ok(None);
    }
    let Plan::Files(plan) = &job.plan;
    ensure!(
        force || !plan.is_doubtful,
        "veda stopped during this call, so later changes cannot be told from its own; `--force` restores what was there before it"
    );
    let (mut saved, mut checked) = (FilePlan::default(), Vec::new());
    for mut span in spans(&vault, &job, force)? {
        let (now, digest) = vault.capture(span.before.root(), span.before.depth())?;
        if force && (now.permits_undo(&span.before, &span.after).is_err() || plan.is_doubtful) {
            span.after = now.clone();
        }
        now.permits_undo(&span.before, &span.after)?;
        saved.saved.push(Saved::new(&span.name, &span.path, digest));
        checked.push((span, now));
    }
    let own = Job {
        call: id,
        run: Arc::clone(&operator.run),
        agent: Arc::clone(&operator.agent),
        task: None,
        target: format!("undo {}", job.target),
        undoes: Some(call),
        state: JobState::Pending,
        plan: Plan::Files(saved),
    };
    gateway.store.add_job(&own, &gateway.process)?;
    Ok(Some((own, checked)))
}
