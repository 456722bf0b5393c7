//! What has been spent of each `[[budget]]`. A charge is a lease of tokens that counts for one window.

use std::collections::BTreeMap;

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

    /// For each scope of a budget, what was charged in each `step` of milliseconds from `since` on.
    pub(crate) fn spending(
        &self,
        budget: &str,
        since: i64,
        step: i64,
    ) -> Result<BTreeMap<String, Vec<(i64, i64)>>> {
        let query = "SELECT counter, max(usable_until), CAST(sum(tokens) AS BIGINT) FROM rate_leases
                     WHERE substr(counter, 1, length(?1)) = ?1 AND usable_until >= ?2 GROUP BY counter, usable_until / ?3 ORDER BY 2";
        let (prefix, mut scopes) = (format!("\nbudget\n{budget}\n"), BTreeMap::<_, Vec<_>>::new());
        for (counter, time, spent) in
            self.transact(Access::Read, |sql| sql.rows::<(String, _, _)>(query, (&prefix, since, step)))?
        {
            scopes.entry(counter.replacen(&prefix, "", 1)).or_default().push((time, spent));
        }
        Ok(scopes)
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
