//! Locks on resources. A resource is named like a path, and its lock covers all that is under it.

use std::collections::HashSet;

use uuid::Uuid;

use super::{Access, Result, Store};

impl Store {
    /// Takes all of the locks or none, so two calls cannot deadlock.
    pub(crate) fn try_lock(&self, resources: &[String], holder: Uuid, process: &str) -> Result<bool> {
        let wanted: Vec<_> =
            resources.iter().map(|resource| format!("{}/", resource.trim_end_matches('/'))).collect();
        self.transact(Access::Fleeting("locks"), |sql| {
            let held: Vec<String> = sql.column("SELECT resource FROM locks", ())?;
            if held.iter().any(|held| wanted.iter().any(|wanted| held.starts_with(wanted) || wanted.starts_with(held))) {
                return Ok(false);
            }
            for resource in &wanted {
                sql.execute("INSERT INTO locks (resource, holder, process) VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING", (resource, holder, process))?;
            }
            Ok(true)
        })
    }

    /// Takes one of so many slots of a kind, for one of so many agents that may hold any at once.
    pub(crate) fn try_slot(
        &self,
        (kind, most): (&str, usize),
        (agent, most_agents): (&str, usize),
        holder: Uuid,
        process: &str,
    ) -> Result<bool> {
        self.transact(Access::Fleeting("locks"), |sql| {
            let held: Vec<String> =
                sql.column("SELECT resource FROM locks WHERE resource LIKE 'slot:%'", ())?;
            let held: Vec<_> =
                held.iter().filter_map(|slot| slot.strip_prefix("slot:")?.split_once(':')).collect();
            let others: HashSet<_> =
                held.iter().map(|(_, its_agent)| *its_agent).filter(|other| *other != agent).collect();
            let has_room = held.iter().filter(|(its_kind, _)| *its_kind == kind).count() < most
                && others.len() < most_agents;
            let insert = "INSERT INTO locks (resource, holder, process) VALUES (?1, ?2, ?3)";
            Ok(has_room && sql.execute(insert, (format!("slot:{kind}:{agent}"), holder, process))? == 1)
        })
    }

    pub(crate) fn unlock(&self, holder: Uuid) -> Result<()> {
        self.transact(Access::Fleeting("locks"), |sql| {
            sql.execute("DELETE FROM locks WHERE holder = ?1", [holder]).map(drop)
        })
    }
}
