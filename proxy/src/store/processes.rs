//! The processes that share this store, and what becomes of a dead one's work.

use std::net::SocketAddr;

use serde::Serialize;

use super::{Access, Job, Result, Store};

#[derive(Serialize)]
pub(crate) struct Process {
    pub(crate) id: String,
    pub(crate) role: String,
    pub(crate) listeners: Vec<SocketAddr>,
}

impl Store {
    pub(crate) fn join(&self, process: &str, role: &str, listeners: &[SocketAddr]) -> Result<()> {
        self.0.announce(process)?;
        let listeners = serde_json::to_string(listeners)?;
        self.transact(Access::Fleeting("processes"), |sql| {
            sql.execute(
                "INSERT INTO processes (id, role, listeners) VALUES (?1, ?2, ?3)",
                [process, role, &listeners],
            )
            .map(drop)
        })
    }

    /// A process with unsettled jobs stays listed, so that the next one finds them.
    pub(crate) fn leave(&self, process: &str) -> Result<()> {
        self.transact(Access::Fleeting("processes"), |sql| {
            sql.execute("DELETE FROM locks WHERE process = ?1", [process])?;
            sql.execute("DELETE FROM processes WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE state = 'pending' AND process = ?1)
                 AND NOT EXISTS (SELECT 1 FROM jobs WHERE due_at IS NOT NULL AND process = ?1)", [process]).map(drop)
        })
    }

    pub(crate) fn live_processes(&self) -> Result<Vec<Process>> {
        Ok(self.processes()?.into_iter().filter(|process| self.0.is_alive(&process.id)).collect())
    }

    /// Frees the locks of every dead process, and hands its unsettled jobs to `heir` alone.
    pub(crate) fn inherit(&self, heir: &str) -> Result<Vec<Job>> {
        let mut inherited = Vec::new();
        for dead in self
            .processes()?
            .into_iter()
            .filter(|process| process.id != heir && !self.0.is_alive(&process.id))
        {
            inherited.extend(self.transact(Access::Durable("processes"), |sql| {
                sql.execute("DELETE FROM locks WHERE process = ?1", [&dead.id])?;
                sql.execute("DELETE FROM processes WHERE id = ?1", [&dead.id])?;
                let mut take = |which: &str| Job::select(sql, &format!("UPDATE jobs SET process = ?1 WHERE {which} AND process = ?2 RETURNING state, due_at, job"), [heir, &dead.id]);
                Ok([take("state = 'pending'")?, take("due_at IS NOT NULL")?].concat())
            })?);
        }
        Ok(inherited)
    }

    fn processes(&self) -> Result<Vec<Process>> {
        let rows: Vec<(_, _, String)> =
            self.transact(Access::Read, |sql| sql.rows("SELECT id, role, listeners FROM processes", ()))?;
        rows.into_iter()
            .map(|(id, role, listeners)| {
                Ok(Process { id, role, listeners: serde_json::from_str(&listeners)? })
            })
            .collect()
    }
}
