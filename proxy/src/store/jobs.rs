//! A job is what must outlive a write's process: how to read its result back, and how to undo it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Access, Result, Store, now};
use crate::effects::Plan;
use crate::records::Subject;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) call: Uuid,
    pub(crate) run: Arc<str>,
    pub(crate) agent: Arc<str>,
    pub(crate) task: Option<String>,
    pub(crate) target: String,
    /// For an undo, the call that it takes back.
    pub(crate) undoes: Option<Uuid>,
    #[serde(skip)]
    pub(crate) state: JobState,
    pub(crate) plan: Plan,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum JobState {
    /// Not read back yet.
    #[default]
    Pending,
    Undoable,
    /// The call changed nothing.
    Unchanged,
    Undone,
}

impl Job {
    pub(super) fn from_rows(rows: Vec<(JobState, String)>) -> Result<Vec<Self>> {
        rows.into_iter().map(|(state, job)| Ok(Self { state, ..serde_json::from_str(&job)? })).collect()
    }
}

impl Store {
    pub(crate) fn add_job(&self, job: &Job, process: &str) -> Result<()> {
        self.transact(Access::Durable("jobs"), |sql| {
            let added = sql.execute(
                "INSERT INTO jobs (call, position, run, task, state, process, created_at, job)
                 VALUES (?1, (SELECT coalesce(max(position), 0) + 1 FROM jobs), ?2, ?3, ?4, ?5, ?6, ?7)",
                (job.call, &job.run, &job.task, job.state, process, now(), serde_json::to_string(job)?),
            );
            added.map(drop)
        })
    }

    pub(crate) fn update_job(&self, job: &Job) -> Result<()> {
        self.transact(Access::Durable("jobs"), |sql| {
            sql.execute(
                "UPDATE jobs SET state = ?2, job = ?3 WHERE call = ?1",
                (job.call, job.state, serde_json::to_string(job)?),
            )
            .map(drop)
        })
    }

    /// Marks a call as undone. If it was itself an undo, what it undid is in force again, and so on.
    pub(crate) fn mark_undone(&self, call: Uuid) -> Result<()> {
        self.transact(Access::Durable("jobs"), |sql| {
            let mut next = Some(call);
            for state in [JobState::Undone, JobState::Undoable].into_iter().cycle() {
                let Some(call) = next else { break };
                let marked = Job::from_rows(sql.rows(
                    "UPDATE jobs SET state = ?2 WHERE call = ?1 RETURNING state, job",
                    (call, state),
                )?)?;
                next = marked.first().and_then(|job| job.undoes);
            }
            Ok(())
        })
    }

    /// The jobs of a call, a run or a task, newest first.
    pub(crate) fn jobs(&self, subject: &Subject) -> Result<Vec<Job>> {
        let query =
            format!("SELECT state, job FROM jobs WHERE {} = ?1 ORDER BY position DESC", subject.kind());
        self.transact(Access::Read, |sql| Job::from_rows(sql.rows(&query, [subject.id()])?))
    }

    pub(crate) fn job(&self, call: Uuid) -> Result<Option<Job>> {
        Ok(self.jobs(&Subject::Call(call))?.pop())
    }
}
