//! Tokens for `[[limit]]`. A token counts from when it is leased until one window after the last
//! moment at which it could be used, so no window of that length ever holds too many calls.

use std::time::Duration;

use uuid::Uuid;

use super::{Access, Result, Sql, Store, now};

pub(crate) struct LeaseRequest {
    pub(crate) counter: String,
    pub(crate) calls: u32,
    pub(crate) every: Duration,
    pub(crate) wanted: u32,
    /// For how long the tokens may be used.
    pub(crate) term: Duration,
}

pub(crate) enum Lease {
    Granted { id: Uuid, tokens: u32 },
    Exhausted { retry_after: Duration },
}

impl Store {
    pub(crate) fn lease_tokens(&self, request: &LeaseRequest) -> Result<Lease> {
        let counter = &request.counter;
        let [every, term] =
            [request.every, request.term].map(|length| i64::try_from(length.as_millis()).unwrap_or_default());
        self.transact(Access::Fleeting(counter), |sql| {
            let now = now();
            let counted = counted_since(sql, counter, now - every)?;
            let tokens =
                u32::try_from(i64::from(request.calls) - counted).unwrap_or_default().min(request.wanted);
            if tokens == 0 {
                let oldest: Vec<Option<i64>> =
                    sql.column("SELECT min(usable_until) FROM rate_leases WHERE counter = ?1", [counter])?;
                let wait = oldest
                    .into_iter()
                    .flatten()
                    .next()
                    .map_or(every, |oldest| (oldest + every - now).min(every));
                return Ok(Lease::Exhausted { retry_after: Duration::from_millis(wait.unsigned_abs()) });
            }
            let id = Uuid::new_v4();
            count_lease(sql, id, counter, tokens.into(), now + term, every)?;
            Ok(Lease::Granted { id, tokens })
        })
    }

    pub(crate) fn return_tokens(&self, counter: &str, lease: Uuid, unused: u32) -> Result<()> {
        self.transact(Access::Fleeting(counter), |sql| give_back(sql, counter, lease, unused.into()))
    }

    /// Drops the counters that nothing counts against any more, such as those of ended runs.
    pub(crate) fn forget_idle_counters(&self) -> Result<()> {
        let idle: Vec<String> = self.transact(Access::Read, |sql| {
            sql.column("SELECT counter FROM rate_counters WHERE expires_at < ?1", [now()])
        })?;
        idle.iter().try_for_each(|counter| {
            let scope =
                if counter.starts_with(super::Charge::PREFIX) { super::budgets::BUDGETS } else { counter };
            self.transact(Access::Fleeting(scope), |sql| {
                if sql.execute(
                    "DELETE FROM rate_counters WHERE counter = ?1 AND expires_at < ?2",
                    (counter, now()),
                )? == 1
                {
                    sql.execute("DELETE FROM rate_leases WHERE counter = ?1", [counter])?;
                }
                Ok(())
            })
        })
    }
}

/// Forgets the leases that ended before `start`, and gives the total of the rest.
pub(super) fn counted_since(sql: &mut Sql<'_>, counter: &str, start: i64) -> Result<i64> {
    let expired: Vec<i64> = sql.column(
        "DELETE FROM rate_leases WHERE counter = ?1 AND usable_until < ?2 RETURNING tokens",
        (counter, start),
    )?;
    add(sql, counter, -expired.iter().sum::<i64>(), 0)
}

pub(super) fn give_back(sql: &mut Sql<'_>, counter: &str, lease: Uuid, unused: i64) -> Result<()> {
    if sql.execute("UPDATE rate_leases SET tokens = tokens - ?2 WHERE id = ?1", (lease, unused))? == 1 {
        add(sql, counter, -unused, 0)?;
    }
    Ok(())
}

pub(super) fn count_lease(
    sql: &mut Sql<'_>,
    id: Uuid,
    counter: &str,
    tokens: i64,
    usable_until: i64,
    every: i64,
) -> Result<()> {
    sql.execute(
        "INSERT INTO rate_leases (id, counter, tokens, usable_until) VALUES (?1, ?2, ?3, ?4)",
        (id, counter, tokens, usable_until),
    )?;
    add(sql, counter, tokens, usable_until + every).map(drop)
}

/// Keeps the total beside the leases, so that leasing costs the same however many there are.
fn add(sql: &mut Sql<'_>, counter: &str, tokens: i64, expires_at: i64) -> Result<i64> {
    let total = sql.column(
        "INSERT INTO rate_counters (counter, tokens, expires_at) VALUES (?1, ?2, ?3)
         ON CONFLICT (counter) DO UPDATE SET tokens = rate_counters.tokens + ?2,
           expires_at = CASE WHEN rate_counters.expires_at > ?3 THEN rate_counters.expires_at ELSE ?3 END
         RETURNING tokens",
        (counter, tokens, expires_at),
    )?;
    Ok(total.into_iter().next().unwrap_or_default())
}
