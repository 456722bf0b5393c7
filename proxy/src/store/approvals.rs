//! People's answers to held calls. A key names an agent and one exact call, never one attempt at it.

use std::collections::HashSet;

use super::{Access, Result, Store, now};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Nobody has been asked until now.
    New,
    Pending,
    /// By this person. It is now used up.
    Approved(String),
    Rejected(String),
}

impl Store {
    /// Takes the approval if there is one, and otherwise notes that one is wanted.
    pub(crate) fn claim_approval(&self, key: &str) -> Result<Standing> {
        self.transact(Access::Durable(key), |sql| {
            sql.execute("DELETE FROM approvals WHERE expires_at < ?1", [now()])?;
            let found: Vec<(String, String)> =
                sql.rows("SELECT state, answered_by FROM approvals WHERE key = ?1", [key])?;
            match found.into_iter().next() {
                None => sql
                    .execute("INSERT INTO approvals VALUES (?1, 'pending', '', ?2)", (key, now() + OPEN_FOR))
                    .map(|_| Standing::New),
                Some((state, by)) if state == "approved" => {
                    sql.execute("DELETE FROM approvals WHERE key = ?1", [key]).map(|_| Standing::Approved(by))
                }
                Some((state, by)) if state == "rejected" => Ok(Standing::Rejected(by)),
                Some(_) => Ok(Standing::Pending),
            }
        })
    }

    pub(crate) fn answer(&self, key: &str, is_approved: bool, by: &str) -> Result<()> {
        self.transact(Access::Durable(key), |sql| {
            let upsert = "INSERT INTO approvals VALUES (?1, ?2, ?3, ?4)
                          ON CONFLICT (key) DO UPDATE SET state = ?2, answered_by = ?3, expires_at = ?4";
            let state = if is_approved { "approved" } else { "rejected" };
            sql.execute(upsert, (key, state, by, now() + OPEN_FOR)).map(drop)
        })
    }

    pub(crate) fn answered_keys(&self) -> Result<HashSet<String>> {
        let query = "SELECT key FROM approvals WHERE state != 'pending' AND expires_at >= ?1";
        Ok(self.transact(Access::Read, |sql| sql.column(query, [now()]))?.into_iter().collect())
    }
}

/// How long a question stays open, and then its answer, in milliseconds.
pub(crate) const OPEN_FOR: i64 = 3_600_000;
