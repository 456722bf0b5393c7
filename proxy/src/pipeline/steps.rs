//! The workflow gate: a step's call waits until each step that it needs is complete and verified.

use std::time::{Duration, Instant};

use veda_policies::Effect;
use veda_policies::workflow::Step;

use super::Case;
use crate::refusal::{Code, Refusal};
use crate::store::StepState;

/// Names one pass through a workflow: by an agent's task, or else by its run.
pub(crate) fn instance(workflow: &str, agent: &str, task_or_run: &str) -> String {
    format!("{workflow}\n{agent}\n{task_or_run}")
}

fn instance_of(case: &Case, step: &Step) -> String {
    let call = &case.intake.call;
    instance(&step.workflow, &call.agent, case.intake.task.as_deref().unwrap_or(&call.run))
}

pub(super) async fn check(case: &Case) -> Result<(), Refusal> {
    for step in &case.steps {
        let (started, rule) = (Instant::now(), format!("{}/{}", step.workflow, step.name));
        loop {
            let instance = instance_of(case, step);
            let progress = case.gateway.store.run(move |store| store.progress(&instance)).await?;
            let of = |name: &str| progress.get(name).copied().unwrap_or_default();
            let (own, retries) =
                (of(&step.name), step.retries.min(case.intake.caller.config.policy.strictness.retries));
            if own.state == StepState::Failed && own.attempts > retries {
                let detail = format!("the step `{}` has failed, and has no retry left", step.name);
                return Err(Code::LoopDetected.because(detail).by_rule(rule));
            }
            let mut needs = step.needs.iter().map(|need| (need, of(need).state));
            let Some((need, state)) = needs.find(|(_, state)| *state != StepState::Completed) else { break };
            // A verdict comes a moment after its call's answer.
            if state == StepState::Running && started.elapsed() < PATIENCE {
                tokio::time::sleep(Duration::from_millis(25)).await;
                continue;
            }
            let standing = match state {
                StepState::Running => "has no verdict yet",
                StepState::Blocked => "could not be verified",
                StepState::Failed => "has failed",
                StepState::Pending | StepState::Completed => "has not been done",
            };
            let detail = format!("the step `{}` needs `{need}`, which {standing}", step.name);
            return Err(Code::StepNotReady.because(detail).by_rule(rule));
        }
    }
    Ok(())
}

/// Durable before the call goes out, so that a crash cannot make it look undone.
pub(super) async fn begin(case: &Case) -> Result<(), Refusal> {
    for step in &case.steps {
        let (instance, name, call) = (instance_of(case, step), step.name.clone(), case.id);
        let needs_verdict = step.verify && case.effect != Effect::Read;
        case.gateway.store.run(move |store| store.begin_step(&instance, &name, call, needs_verdict)).await?;
    }
    Ok(())
}

const PATIENCE: Duration = Duration::from_secs(10);
