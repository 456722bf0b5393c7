//! What has been spent of each `[[budget]]`. A charge is a lease of tokens that counts for one window.

use uuid::Uuid;

use super::rates::{count_lease, counted_since};
use super::{Access, Result, Store, now};

#[derive(Clone)]
pub(crate) struct Charge {
    pub(crate) id: Uuid,
    pub(crate) budget: std::sync::Arc<str>,
    pub(crate) counter: String,
    pub(crate) amount: i64,
    pub(crate) max: i64,
    /// In milliseconds.
    pub(crate) every: i64,
}

impl Store {
    /// Makes all the charges or none. Gives the first that does not fit, with what is left of its budget.
    pub(crate) fn charge(&self, charges: &[Charge]) -> Result<Option<(Charge, i64)>> {
        self.transact(Access::Durable("budgets"), |sql| {
            let now = now();
            for charge in charges {
                let left = charge.max - counted_since(sql, &charge.counter, now - charge.every)?;
                if charge.amount > left {
                    return Ok(Some((charge.clone(), left.max(0))));
                }
            }
            for Charge { id, counter, amount, every, .. } in charges {
                count_lease(sql, *id, counter, *amount, now, *every)?;
            }
            Ok(None)
        })
    }
}
