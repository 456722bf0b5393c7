//! The kill switch.

use jiff::Timestamp;
use serde::Serialize;

use super::{Access, Result, Store, now};

pub(crate) const EVERY_AGENT: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Halt {
    pub(crate) agent: String,
    pub(crate) by: String,
    pub(crate) since: Timestamp,
}

impl Store {
    pub(crate) fn halt(&self, agent: &str, by: &str) -> Result<()> {
        self.transact(Access::Durable("halts"), |sql| {
            sql.execute(
                "INSERT INTO halts (agent, halted_by, halted_at) VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING",
                (agent, by, now()),
            )?;
            sql.change_view()
        })
    }

    /// Lifts one agent's halt, or every halt. Returns whether there was any.
    pub(crate) fn resume(&self, agent: &str) -> Result<bool> {
        self.transact(Access::Durable("halts"), |sql| {
            sql.change_view()?;
            Ok(sql.execute("DELETE FROM halts WHERE agent = ?1 OR ?1 = ?2", [agent, EVERY_AGENT])? > 0)
        })
    }

    pub(crate) fn halts(&self) -> Result<Vec<Halt>> {
        let rows = self.transact(Access::Read, |sql| {
            sql.rows("SELECT agent, halted_by, halted_at FROM halts ORDER BY agent", ())
        })?;
        Ok(rows
            .into_iter()
            .map(|(agent, by, at)| Halt {
                agent,
                by,
                since: Timestamp::from_millisecond(at).unwrap_or_default(),
            })
            .collect())
    }
}
