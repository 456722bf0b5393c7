//! The budget gate: a call is priced as it is decided, charged as it is admitted, and given its money
//! back only if it is known to have spent none.

use std::sync::Arc;

use uuid::Uuid;

use super::{Answered, Case};
use crate::refusal::{Code, Refusal};
use crate::store::Charge;

/// A call that cannot be priced is held. If a person lets it go, it is charged nothing.
pub(super) fn price(case: &Case) -> Result<Vec<Charge>, Refusal> {
    let call = &case.intake.call;
    let mut charges = Vec::new();
    for budget in case.intake.caller.config.policy.budgets(call, case.effect)? {
        let amount = match budget.amount(call, case.effect) {
            Ok(amount) => amount,
            Err(_) if case.approver.is_some() => continue,
            Err(cause) => {
                let detail =
                    format!("the budget `{}` cannot price this call, so a person must: {cause}", budget.name);
                return Err(Code::ApprovalPending.because(detail).by_rule(Arc::clone(&budget.name)));
            }
        };
        charges.push(Charge {
            id: Uuid::new_v4(),
            budget: Arc::clone(&budget.name),
            counter: format!("\nbudget\n{}", budget.per.key(&budget.name, call)),
            amount,
            max: budget.max,
            every: budget.every.as_millis().try_into().unwrap_or_default(),
        });
    }
    Ok(charges)
}

pub(super) async fn reserve(case: &mut Case, charges: Vec<Charge>) -> Result<(), Refusal> {
    let wanted = charges.clone();
    let Some((charge, left)) = case.gateway.store.run(move |store| store.charge(&wanted)).await? else {
        (case.charges, case.gates.budget_cleared) = (charges, true);
        return Ok(());
    };
    let detail =
        format!("this call costs {}, and {left} is left of the budget `{}`", charge.amount, charge.budget);
    case.object(Code::BudgetExceeded.because(detail).by_rule(charge.budget))
}

/// A timeout, a 5xx or a tool's own error may have spent the money, and stays charged.
pub(super) fn is_unspent<A>(result: &Result<Answered<A>, Refusal>) -> bool {
    match result {
        Ok(Answered::Forwarded(_, completion)) => matches!(completion.status, Some(400..=407 | 410..500)),
        Ok(Answered::Planned) => true,
        Err(refusal) => !refusal.may_be_seen,
    }
}

/// If the store cannot take it back, it stays charged.
pub(super) async fn release(case: &mut Case) {
    let charges = std::mem::take(&mut case.charges);
    let releasing = case.gateway.store.run(move |store| {
        charges.iter().try_for_each(|charge| store.return_tokens(&charge.counter, charge.id, charge.amount))
    });
    let _ = releasing.await;
}
