//! Nonces of presented envelopes, each good once.

use super::{Access, Result, Store, now};

impl Store {
    /// True for exactly one caller, across processes and restarts.
    pub(crate) fn consume_nonce(&self, nonce: &str, agent: &str, run: &str) -> Result<bool> {
        self.transact(Access::Durable(nonce), |sql| {
            let added = sql.execute(
                "INSERT INTO nonce_registry (nonce, created_at, expires_at, source_agent, workflow_id)
                 VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING",
                (nonce, now(), now() + KEPT_MILLISECONDS, agent, run),
            )?;
            Ok(added == 1)
        })
    }

    pub(crate) fn has_nonce(&self, nonce: &str) -> Result<bool> {
        self.transact(Access::Read, |sql| {
            Ok(!sql
                .column::<String>("SELECT nonce FROM nonce_registry WHERE nonce = ?1", [nonce])?
                .is_empty())
        })
    }
}

/// Far longer than an envelope is fresh, so that a clock set back does not revive one.
const KEPT_MILLISECONDS: i64 = 24 * 60 * 60 * 1000;
