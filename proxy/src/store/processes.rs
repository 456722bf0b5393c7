//! The processes that share this store, and what becomes of a dead one's work.

use std::net::SocketAddr;

use serde::Serialize;

use super::{Access, Job, Result, Store, now};

#[derive(Clone, Serialize)]
pub(crate) struct Process {
    pub(crate) id: String,
    pub(crate) role: String,
    pub(crate) listeners: Vec<SocketAddr>,
}

impl Store {
    pub(crate) fn join(&self, process: &Process) -> Result<()> {
        self.database.announce(&process.id)?;
        self.transact(Access::Fleeting("processes"), |sql| {
            self.list(sql, process).and_then(|()| sql.change_view())
        })
    }

    /// In a fleet, a process is alive for as long as it keeps saying so. One that was taken for dead is listed again.
    pub(crate) fn beat(&self, process: &Process) -> Result<()> {
        self.transact(Access::Statement, |sql| self.list(sql, process))
    }

    fn list(&self, sql: &mut super::Sql<'_>, process: &Process) -> Result<()> {
        let upsert = "INSERT INTO processes (id, role, listeners, home, seen_at) VALUES (?1, ?2, ?3, ?4, ?5)
                      ON CONFLICT (id) DO UPDATE SET seen_at = ?5";
        sql.execute(
            upsert,
            (&process.id, &process.role, serde_json::to_string(&process.listeners)?, &self.home, now()),
        )
        .map(drop)
    }

    /// A process with unsettled jobs stays listed, so that the next one finds them.
    pub(crate) fn leave(&self, process: &str) -> Result<()> {
        self.transact(Access::Fleeting("processes"), |sql| {
            sql.execute("UPDATE processes SET seen_at = 0 WHERE id = ?1", [process])?;
            forget(sql, process)
        })
    }

    pub(crate) fn live_processes(&self) -> Result<Vec<Process>> {
        self.processes("1 = ?1", 1.into(), true)
    }

    /// Those with the same home, and so on the same machine.
    pub(crate) fn neighbours(&self) -> Result<Vec<Process>> {
        self.processes("home = ?1", (*self.home).into(), true)
    }

    /// Frees the locks of every dead process, and hands its unsettled jobs to `heir` alone. A job about
    /// files goes only to a process with the same home.
    pub(crate) fn inherit(&self, heir: &str) -> Result<Vec<Job>> {
        let (mut inherited, suspects) = (Vec::new(), self.database.suspects_before().max(1));
        for dead in self
            .processes("seen_at < ?1", suspects.into(), false)?
            .into_iter()
            .filter(|process| process.id != heir)
        {
            inherited.extend(self.transact(Access::Durable("processes"), |sql| {
                let mut take = |which: &str| {
                    let update = format!("UPDATE jobs SET process = ?1 WHERE {which} AND process = ?2 AND home IN ('', ?3) RETURNING state, due_at, job");
                    Job::select(sql, &update, [heir, &dead.id, &self.home])
                };
                let taken = [take("state = 'pending'")?, take("due_at IS NOT NULL")?].concat();
                forget(sql, &dead.id).map(|()| taken)
            })?);
        }
        Ok(inherited)
    }

    fn processes(
        &self,
        condition: &str,
        parameter: serde_json::Value,
        is_alive: bool,
    ) -> Result<Vec<Process>> {
        let query = format!("SELECT id, role, listeners, seen_at FROM processes WHERE {condition}");
        let rows: Vec<(String, _, String, _)> =
            self.transact(Access::Read, |sql| sql.rows(&query, [parameter]))?;
        let wanted =
            rows.into_iter().filter(|(id, _, _, seen_at)| self.database.is_alive(id, *seen_at) == is_alive);
        wanted
            .map(|(id, role, listeners, _)| {
                Ok(Process { id, role, listeners: serde_json::from_str(&listeners)? })
            })
            .collect()
    }
}

fn forget(sql: &mut super::Sql<'_>, process: &str) -> Result<()> {
    sql.execute("DELETE FROM locks WHERE process = ?1", [process])?;
    let delete = "DELETE FROM processes WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE state = 'pending' AND process = ?1)
                  AND NOT EXISTS (SELECT 1 FROM jobs WHERE due_at IS NOT NULL AND process = ?1)";
    sql.execute(delete, [process]).map(drop)
}
