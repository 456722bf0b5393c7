//! Rate limits, and the locks on what a write will change.

use std::sync::Arc;

use veda_policies::Effect;

use super::Case;
use super::decide::Decided;
use crate::effects::Locks;
use crate::refusal::Refusal;

pub(super) struct Admitted {
    pub(super) decided: Decided,
    pub(super) locks: Option<Locks>,
    _sealed: (),
}

pub(super) async fn admit(case: &mut Case, decided: Decided) -> Result<Admitted, Refusal> {
    let (gateway, config) = (Arc::clone(&case.gateway), Arc::clone(&case.intake.caller.config));
    let taken = match config.policy.limits(&case.intake.call, case.effect) {
        Ok(limits) => gateway.rates.take(&gateway.store, &limits, &case.intake.call).await,
        Err(denial) => Err(denial.into()),
    };
    taken.or_else(|refusal| case.object(refusal))?;
    let mut locks = None;
    if case.effect == Effect::Reversible && !case.intake.files.is_empty() {
        let resources =
            case.intake.files.iter().map(|file| file.root().to_string_lossy().into_owned()).collect();
        locks = Some(Locks::acquire(&gateway, case.id, resources).await?);
        // The wait may have been long.
        gateway.watch.view()?.check_halt(&case.intake.call.agent)?;
    }
    Ok(Admitted { decided, locks, _sealed: () })
}
