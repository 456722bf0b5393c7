//! The kill switch, then the gates.

use veda_policies::address::Reach;
use veda_policies::{Effect, Grant};

use super::validate::Validated;
use super::{Case, budget, protect};
use crate::refusal::{Code, Refusal};
use crate::upstream::Route;

pub(super) struct Decided {
    /// Where an HTTP call may be sent.
    pub(super) route: Option<Route>,
    /// The call may go out even if it cannot be checkpointed.
    pub(super) accepts_no_undo: bool,
    pub(super) reach: Reach,
    pub(super) stamps: bool,
    /// What admitting it will cost.
    pub(super) charges: Vec<crate::store::Charge>,
    _sealed: (),
}

pub(super) async fn decide(case: &mut Case, _: &Validated) -> Result<Decided, Refusal> {
    let view = case.gateway.watch.view()?;
    view.check_halt(&case.intake.call.agent)?;
    protect::check(case)?;
    if let (Some(server), Some(tool)) = (&case.intake.pinned_as, case.intake.call.tool())
        && !view.changed_tools.is_empty()
        && let Some(change) = view.changed_tools.get(&(server.to_string(), tool.to_owned()))
    {
        case.change = Some(change.clone());
        case.object(
            Code::ToolChanged
                .because(format!("the definition of `{tool}` has changed since it was first seen")),
        )?;
    }
    case.gates.zte_cleared = true;

    let (policy, call) = (&case.intake.caller.config.policy, &case.intake.call);
    let granted = match case.intake.shell.as_deref() {
        Some(line) => line.as_ref().map_err(Refusal::clone).and_then(|line| line.decide(policy, call)),
        None => policy.decide(call).map_err(Refusal::from),
    };
    let grant = match granted {
        Ok(grant) => grant,
        // A person has named this very host.
        Err(refusal) if refusal.code == Code::NoMatchingRule && case.approver.is_some() => {
            Grant { reach: Reach::Named, ..Grant::none(case.effect) }
        }
        Err(refusal) => {
            case.object(refusal)?;
            Grant { irreversible: true, reach: Reach::Observed, ..Grant::none(case.effect) }
        }
    };
    (case.effect, case.rule, case.waits) = (grant.effect, grant.rule, grant.waits);
    let has_resource =
        case.intake.recognised.as_ref().is_some_and(|recognised| recognised.resource().is_some());
    let can_be_undone = case.is_checkpointed_on_disk() || (case.effect == Effect::Reversible && has_resource);
    let asks_for_a_person = case.presented.as_ref().is_some_and(|envelope| {
        envelope.member("governance", "human_approval_required") == Some(&true.into())
    });
    if case.approver.is_none() && (grant.held_by.is_some() || asks_for_a_person) {
        let held = Code::ApprovalPending.because("this call waits for a person's approval");
        case.object(Refusal { rule: grant.held_by, ..held })?;
    }
    // An approver is told whether the call can be undone, and accepts only that.
    let accepts_no_undo = grant.irreversible || (case.approver.is_some() && !can_be_undone);
    if case.effect != Effect::Read && !can_be_undone && !accepts_no_undo {
        case.object(
            Code::CheckpointUnavailable
                .because("this call may change something, and there is no way to undo it"),
        )?;
    }
    case.gates.spe_chain_passed = case.overlooked.is_none();

    // Only an allowed name is looked up: a DNS query is a way out too.
    let reach = if case.gateway.observes { grant.reach.max(Reach::Observed) } else { grant.reach };
    let route = match &case.intake.call.http {
        Some(http) => {
            let route =
                case.intake.caller.config.upstream.route(&http.endpoint, reach, &view.listeners).await;
            case.gates.zte_cleared = route.is_ok();
            Some(route?)
        }
        None => None,
    };
    // No data class can be configured, so every call that gets here is within them.
    case.gates.legal_cleared = true;
    let priced = budget::price(case);
    case.gates.budget_cleared = priced.as_ref().is_ok_and(Vec::is_empty);
    let charges = priced.or_else(|refusal| case.object(refusal).map(|()| Vec::new()))?;
    Ok(Decided { route, accepts_no_undo, reach, stamps: grant.stamps, charges, _sealed: () })
}
