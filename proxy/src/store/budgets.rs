//! What has been spent of each `[[budget]]`. A charge is a lease of tokens that counts for one window.

use uuid::Uuid;
use veda_policies::Quote;

use super::rates::{count_lease, counted_since};
use super::{Access, Result, Store, now};

#[derive(Clone)]
pub(crate) struct Charge {
    pub(crate) id: Uuid,
    pub(crate) budget: std::sync::Arc<str>,
    pub(crate) counter: String,
    pub(crate) quote: Quote,
    pub(crate) max: i64,
    pub(crate) scale: i64,
    /// In milliseconds.
    pub(crate) every: i64,
}

/// A charge that does not fit, and what is left of its budget.
type Shortfall = (Charge, i64);

impl Store {
    /// Makes all the charges or none, and gives them back as they were made.
    pub(crate) fn charge(
        &self,
        mut charges: Vec<Charge>,
    ) -> Result<std::result::Result<Vec<Charge>, Shortfall>> {
        self.transact(Access::Durable("budgets"), |sql| {
            let now = now();
            for charge in &mut charges {
                let left = charge.max - counted_since(sql, &charge.counter, now - charge.every)?;
                if charge.quote.least > left {
                    return Ok(Err((charge.clone(), left.max(0))));
                }
                charge.quote.amount = charge.quote.amount.min(left);
            }
            for Charge { id, counter, quote, every, .. } in &charges {
                count_lease(sql, *id, counter, quote.amount, now, *every)?;
            }
            Ok(Ok(charges))
        })
    }

    /// Changes each charge to what was really spent.
    pub(crate) fn settle(&self, spent: &[(Charge, i64)]) -> Result<()> {
        self.transact(Access::Durable("budgets"), |sql| {
            spent.iter().try_for_each(|(charge, spent)| {
                super::rates::give_back(sql, &charge.counter, charge.id, charge.quote.amount - spent)
            })
        })
    }
}
