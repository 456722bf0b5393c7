//! Where each step of a workflow stands. A step is as far as its newest call.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Access, JobState, Result, Sql, Store, now};

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Progress {
    pub(crate) state: StepState,
    /// Calls since it was last complete.
    pub(crate) attempts: u32,
    pub(crate) call: Option<Uuid>,
    /// Its newest call is known to have done nothing.
    #[serde(skip)]
    pub(crate) did_nothing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub(crate) enum StepState {
    #[default]
    Pending,
    /// It has no answer yet, or no verdict.
    Running,
    /// It may have happened, and nothing can say.
    Blocked,
    Failed,
    Completed,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Ending {
    Ok,
    /// The tool never saw it, or turned it down.
    Rejected,
    Error,
    Unknown,
}

impl Store {
    pub(crate) fn progress(&self, instance: &str) -> Result<HashMap<String, Progress>> {
        self.transact(Access::Read, |sql| progress(sql, instance))
    }

    pub(crate) fn begin_step(
        &self,
        instance: &str,
        step: &str,
        call: Uuid,
        needs_verdict: bool,
    ) -> Result<()> {
        self.transact(Access::Durable(instance), |sql| {
            let earlier =
                progress(sql, instance)?.remove(step).filter(|step| step.state != StepState::Completed);
            let attempts = earlier.map_or(0, |step| step.attempts) + 1;
            sql.execute("DELETE FROM steps WHERE instance = ?1 AND step = ?2", [instance, step])?;
            let row = (instance, step, call, u8::from(needs_verdict), attempts, now() + KEPT_MILLISECONDS);
            sql.execute("INSERT INTO steps VALUES (?1, ?2, ?3, ?4, ?5, NULL, NULL, ?6)", row).map(drop)
        })
    }

    pub(crate) fn end_step(&self, call: Uuid, ending: Ending) -> Result<()> {
        let update = "UPDATE steps SET ending = ?2 WHERE call = ?1 AND ending IS NULL";
        self.transact(Access::Durable("steps"), |sql| sql.execute(update, (call, ending)).map(drop))
    }

    pub(crate) fn judge_step(&self, call: Uuid, verdict: &str) -> Result<()> {
        let update = "UPDATE steps SET verdict = ?2 WHERE call = ?1";
        self.transact(Access::Durable("steps"), |sql| sql.execute(update, (call, verdict)).map(drop))
    }
}

fn progress(sql: &mut Sql<'_>, instance: &str) -> Result<HashMap<String, Progress>> {
    type Row = (String, Uuid, u8, u32, Option<Ending>, Option<String>, Option<JobState>);
    let query = "SELECT step, steps.call, needs_verdict, attempts, ending, verdict, jobs.state
                 FROM steps LEFT JOIN jobs ON jobs.call = steps.call WHERE instance = ?1";
    let read = |(step, call, needs_verdict, attempts, ending, verdict, job): Row| {
        let state = match (verdict.as_deref(), ending) {
            _ if job == Some(JobState::Undone) => return (step, Progress::default()),
            (Some("PASS"), _) => StepState::Completed,
            (Some("FAIL"), _) | (_, Some(Ending::Rejected)) => StepState::Failed,
            (_, Some(Ending::Ok)) if needs_verdict == 0 => StepState::Completed,
            (None, _) if job == Some(JobState::Pending) => StepState::Running,
            (_, None) => StepState::Running,
            (_, Some(Ending::Error)) => StepState::Failed,
            (_, Some(Ending::Ok | Ending::Unknown)) => StepState::Blocked,
        };
        (step, Progress { state, attempts, call: Some(call), did_nothing: ending == Some(Ending::Rejected) })
    };
    Ok(sql.rows(query, [instance])?.into_iter().map(read).collect())
}

const KEPT_MILLISECONDS: i64 = 30 * 24 * 60 * 60 * 1000;
