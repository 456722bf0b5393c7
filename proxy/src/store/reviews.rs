//! What reviewers have said of the inbox's groups.

use std::collections::HashMap;

use super::{Access, Result, Store};

impl Store {
    /// `seen_until` is a time as the ledger spells it.
    pub(crate) fn review(&self, groups: &[String], seen_until: &str, muted_until: i64) -> Result<()> {
        let upsert = "INSERT INTO reviews VALUES (?1, ?2, ?3) ON CONFLICT (kind) DO UPDATE SET seen_until = ?2, muted_until = ?3";
        self.transact(Access::Durable("reviews"), |sql| {
            groups
                .iter()
                .try_for_each(|group| sql.execute(upsert, (group, seen_until, muted_until)).map(drop))
        })
    }

    pub(crate) fn reviews(&self) -> Result<HashMap<String, (String, i64)>> {
        let rows = self.transact(Access::Read, |sql| {
            sql.rows("SELECT kind, seen_until, muted_until FROM reviews", ())
        })?;
        Ok(rows
            .into_iter()
            .map(|(group, seen_until, muted_until)| (group, (seen_until, muted_until)))
            .collect())
    }
}
