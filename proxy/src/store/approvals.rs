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
            sql.execute("DELETE FROM approvals WHERE key = ?1 AND expires_at < ?2", (key, now()))?;
            let found: Vec<(String, String)> =
                sql.rows("SELECT state, answered_by FROM approvals WHERE key = ?1", [key])?;
            let (state, by) = found.into_iter().next().unwrap_or_default();
            let ask = "INSERT INTO approvals VALUES (?1, 'pending', '', ?2, 0)
                       ON CONFLICT (key) DO UPDATE SET state = 'pending', expires_at = ?2";
            let spend = "UPDATE approvals SET state = 'spent', expires_at = ?2, spent_at = ?3 WHERE key = ?1";
            match state.as_str() {
                "pending" => Ok(Standing::Pending),
                "rejected" => Ok(Standing::Rejected(by)),
                "approved" => {
                    sql.execute(spend, (key, now() + OPEN_FOR, now()))?;
                    sql.change_view().map(|()| Standing::Approved(by))
                }
                _ => sql.execute(ask, (key, now() + OPEN_FOR)).map(|_| Standing::New),
            }
        })
    }

    /// Answers a call that was made at `asked_at`, once `record` has succeeded. False, if the same call has gone out since.
    pub(crate) fn answer(
        &self,
        key: &str,
        asked_at: i64,
        is_approved: bool,
        by: &str,
        record: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<bool> {
        self.transact(Access::Durable(key), |sql| {
            let upsert = "INSERT INTO approvals VALUES (?1, ?2, ?3, ?4, 0) ON CONFLICT (key)
                          DO UPDATE SET state = ?2, answered_by = ?3, expires_at = ?4 WHERE approvals.spent_at <= ?5";
            let state = if is_approved { "approved" } else { "rejected" };
            let is_open = sql.execute(upsert, (key, state, by, now() + OPEN_FOR, asked_at))? == 1;
            sql.change_view()?;
            Ok(is_open.then(record).transpose()?.is_some())
        })
    }

    /// `open`, `approved`, `rejected` or `spent`, for a call that was made at `asked_at`.
    pub(crate) fn approval(&self, key: &str, asked_at: i64) -> Result<String> {
        let query = "SELECT state, spent_at FROM approvals WHERE key = ?1 AND expires_at >= ?2";
        Ok(match self.transact(Access::Read, |sql| sql.rows::<(String, i64)>(query, (key, now())))?.pop() {
            Some((_, spent_at)) if spent_at > asked_at => "spent".into(),
            Some((state, _)) if state == "approved" || state == "rejected" => state,
            _ => "open".into(),
        })
    }

    pub(crate) fn answered_keys(&self) -> Result<HashSet<String>> {
        let query = "SELECT key FROM approvals WHERE state IN ('approved', 'rejected') AND expires_at >= ?1";
        Ok(self.transact(Access::Read, |sql| sql.column(query, [now()]))?.into_iter().collect())
    }
}

/// How long a question stays open, and then its answer, in milliseconds.
pub(crate) const OPEN_FOR: i64 = 3_600_000;
