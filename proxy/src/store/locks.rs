//! Locks on resources. A resource is named like a path, and its lock covers all that is under it.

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

    pub(crate) fn unlock(&self, holder: Uuid) -> Result<()> {
        self.transact(Access::Fleeting("locks"), |sql| {
            sql.execute("DELETE FROM locks WHERE holder = ?1", [holder]).map(drop)
        })
    }
}
