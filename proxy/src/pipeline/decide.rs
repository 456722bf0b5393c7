//! The kill switch, then the gates.

use veda_policies::address::Reach;
use veda_policies::{Effect, Grant};

use super::validate::Validated;
use super::{Case, protect};
use crate::refusal::{Code, Refusal};
use crate::upstream::Route;

pub(super) struct Decided {
    /// Where an HTTP call may be sent.
    pub(super) route: Option<Route>,
    /// The call may go out even if it cannot be checkpointed.
    pub(super) accepts_no_undo: bool,
    pub(super) reach: Reach,
    pub(super) stamps: bool,
    _sealed: (),
}

pub(super) async fn decide(case: &mut Case, _: Validated) -> Result<Decided, Refusal> {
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
        Err(refusal) => {
            case.object(refusal)?;
            Grant { irreversible: true, reach: Reach::Observed, ..Grant::none(case.effect) }
        }
    };
    (case.effect, case.rule, case.waits) = (grant.effect, grant.rule, grant.waits);
    let has_resource =
        case.intake.recognised.as_ref().is_some_and(|recognised| recognised.resource().is_some());
    let can_be_undone = case.is_checkpointed_on_disk() || (case.effect == Effect::Reversible && has_resource);
    if case.effect != Effect::Read && !can_be_undone && !grant.irreversible {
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
    // No data class or budget can be configured, so every call that gets here is within them.
    (case.gates.legal_cleared, case.gates.budget_cleared) = (true, true);
    Ok(Decided { route, accepts_no_undo: grant.irreversible, reach, stamps: grant.stamps, _sealed: () })
}
