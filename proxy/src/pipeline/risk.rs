//! Scores a call, by what it is and by what its run has read. What a run has read is in the store, so
//! every process knows it; each keeps a copy, so that most calls need not ask.

use std::sync::Arc;

use dashmap::DashMap;
use veda_policies::address::Reach;
use veda_policies::results::Treatment;
use veda_policies::risk::{Factor, Risk};
use veda_policies::{Call, Effect};

use super::Case;
use crate::gateway::Gateway;
use crate::http::normalise::is_credential;
use crate::refusal::Refusal;
use crate::store::now;

/// When each mark lapses, for each run or agent.
#[derive(Default)]
pub(crate) struct Exposures(DashMap<Arc<str>, foldhash::HashMap<String, i64>, foldhash::fast::RandomState>);

pub(super) async fn assess(case: &Case, effect: Effect) -> Result<Risk, Refusal> {
    let (gateway, call, findings) = (&case.gateway, &case.intake.call, &case.findings);
    if call.is_session() {
        return Ok(Risk::default());
    }
    let (scope, sends) =
        (gateway.scope(&call.agent, &call.run), effect != Effect::Read && case.intake.is_outbound());
    let marks = [PRIVATE, UNTRUSTED, INJECTED, &if sends { destination(call) } else { String::new() }];
    let mut standing = gateway.exposures.standing(scope, marks);
    // Only a write to somewhere new can be critical, and it must know what other processes have read.
    if let (true, [.., false]) = (sends, standing) {
        Box::pin(gateway.exposures.refresh(gateway, scope, marks.map(str::to_owned).into())).await?;
        standing = gateway.exposures.standing(scope, marks);
    }
    let [private, untrusted, injected, is_known] = standing;
    let policy = &case.intake.caller.config.policy;
    Ok(Risk::of([
        (effect != Effect::Read, Factor::Write),
        (effect == Effect::Irreversible, Factor::Irreversible),
        (findings.is_sensitive || findings.secret.is_some(), Factor::Sensitive),
        (sends && !is_known, Factor::NewDestination),
        (findings.is_nested, Factor::NestedEncoding),
        (findings.has_hidden_characters, Factor::HiddenCharacters),
        (
            call.http.as_ref().is_some_and(|http| policy.is_look_alike(&http.endpoint.host)),
            Factor::LookAlikeHost,
        ),
        (sends && private, Factor::ReadPrivate),
        (sends && untrusted, Factor::ReadUntrusted),
        (injected, Factor::ReadInjected),
    ]))
}

/// Notes what an admitted call is about to bring into its run, before the agent can have it.
pub(super) async fn expose(case: &Case, reach: Reach) -> Result<(), Refusal> {
    let (intake, call, results) = (&case.intake, &case.intake.call, &case.results);
    if call.is_session() {
        return Ok(());
    }
    let (is_private, is_untrusted) = match &call.http {
        _ if call.is_for_a_model() => (false, false),
        Some(http) => {
            let signs_in = http.headers.keys().any(is_credential)
                || intake.caller.config.credentials.injected(http).is_some();
            (signs_in && case.effect == Effect::Read, reach < Reach::Named)
        }
        None if intake.recognised.is_some() || intake.shell.is_some() => (case.effect == Effect::Read, false),
        None => (false, true),
    };
    // An approval is for one call, and does not make its destination a known one.
    let is_excused = case.risk.score > intake.caller.config.policy.strictness.max_risk;
    let sent_to =
        (case.effect != Effect::Read && intake.is_outbound() && !is_excused).then(|| destination(call));
    let marks = [
        (is_private || results.is_private).then_some(PRIVATE),
        ((is_untrusted && !results.is_treated(Treatment::Trust)) || results.is_untrusted)
            .then_some(UNTRUSTED),
        sent_to.as_deref(),
    ];
    let (gateway, scope) = (&case.gateway, case.gateway.scope(&call.agent, &call.run));
    match gateway.exposures.stale(scope, marks.into_iter().flatten()) {
        stale if stale.is_empty() => Ok(()),
        stale => Box::pin(gateway.exposures.store(gateway, scope, stale)).await,
    }
}

/// In force in this process at once, and in others when the future ends.
pub(super) fn note_injection(gateway: &Arc<Gateway>, scope: &Arc<str>) -> impl Future<Output = ()> + use<> {
    let stale = gateway.exposures.stale(scope, [INJECTED].into_iter());
    gateway.exposures.keep(scope, stale.iter().map(|mark| (mark.clone(), now() + LIFE)));
    let (gateway, scope) = (Arc::clone(gateway), Arc::clone(scope));
    async move {
        if !stale.is_empty() {
            let _ = gateway.exposures.store(&gateway, &scope, stale).await;
        }
    }
}

impl Exposures {
    fn standing<const N: usize>(&self, scope: &str, marks: [&str; N]) -> [bool; N] {
        let (known, now) = (self.0.get(scope), now());
        marks.map(|mark| known.as_ref().and_then(|known| known.get(mark)).is_some_and(|until| *until > now))
    }

    /// Those that the store does not have, or that are due to be renewed.
    fn stale<'a>(&self, scope: &str, marks: impl Iterator<Item = &'a str>) -> Vec<String> {
        let is_fresh = |mark: &str| {
            self.0
                .get(scope)
                .is_some_and(|known| known.get(mark).is_some_and(|until| *until > now() + LIFE - RENEWAL))
        };
        marks.filter(|mark| !is_fresh(mark)).map(str::to_owned).collect()
    }

    async fn store(&self, gateway: &Gateway, scope: &Arc<str>, marks: Vec<String>) -> Result<(), Refusal> {
        let (name, until) = (filed_under(scope), now() + LIFE);
        let counted: Vec<_> = marks.iter().map(|mark| (mark.clone(), 1)).collect();
        gateway.store.run(move |store| store.mark(&name, &counted, until)).await?;
        self.keep(scope, marks.into_iter().map(|mark| (mark, until)));
        Ok(())
    }

    async fn refresh(&self, gateway: &Gateway, scope: &Arc<str>, marks: Vec<String>) -> Result<(), Refusal> {
        let (name, wanted) = (filed_under(scope), marks.clone());
        let expiries = gateway.store.run(move |store| store.expiries(&name, &wanted)).await?;
        self.keep(scope, marks.into_iter().zip(expiries).filter(|(_, until)| *until > now()));
        Ok(())
    }

    fn keep(&self, scope: &Arc<str>, marks: impl Iterator<Item = (String, i64)>) {
        let mut known = self.0.entry(Arc::clone(scope)).or_default();
        if known.len() >= MAX_COPIED {
            known.retain(|mark, _| [PRIVATE, UNTRUSTED, INJECTED].contains(&mark.as_str()));
        }
        known.extend(marks);
    }

    pub(crate) fn sweep(&self) {
        let now = now();
        self.0.retain(|_, known| known.values().any(|until| *until > now));
    }
}

fn filed_under(scope: &str) -> String {
    format!("exposure\n{scope}")
}

fn destination(call: &Call) -> String {
    [if call.server().is_some() { "server " } else { "host " }, call.destination()].concat()
}

const PRIVATE: &str = "private";
const UNTRUSTED: &str = "untrusted";
const INJECTED: &str = "injected";
/// In milliseconds.
const LIFE: i64 = 65 * 60 * 1000;
const RENEWAL: i64 = 5 * 60 * 1000;
const MAX_COPIED: usize = 4096;
