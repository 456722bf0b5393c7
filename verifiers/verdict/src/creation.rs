//! Whether a call made what it says it made.

use std::ops::RangeInclusive;

use crate::{Assertion, Confidence, Ruling, Sha256, Truth, Value, Verdict};

#[derive(Clone, Debug)]
pub struct Creation {
    /// The artifact that the answer, or the agent's claim, names.
    pub named: Option<String>,
    /// The named artifact if it exists, and every other that bears the marker.
    pub candidates: Vec<Candidate>,
    pub listing: Listing,
    pub marker: Marker,
    /// In the provider's own milliseconds.
    pub window: RangeInclusive<i64>,
    /// The provider may not show a new artifact yet.
    pub may_lag: bool,
    /// The provider's answer said that the call failed.
    pub is_reported_failed: bool,
    pub lifecycle: Lifecycle,
    pub assertions: Vec<Assertion>,
    pub accepts_bounded: bool,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub id: String,
    pub mark: Mark,
    pub created: Time,
    pub state: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Ours,
    /// Some other call's.
    Other,
    None,
}

/// When an artifact was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    Provider(i64),
    /// A caller could have set it, so it can count against an artifact but never for one.
    Settable(i64),
    /// The caller did set it, or the provider should have given one and did not.
    Untrusted,
    /// This provider keeps none.
    NotKept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// The proxy stamped it, so nobody knew it before the call.
    Secret,
    /// The agent was given it, and could have put it on something old.
    Disclosed,
    Unstamped,
}

/// The search for other artifacts with the marker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listing {
    NotOffered,
    Complete { has_named: bool },
    Partial(String),
}

/// States that an artifact can be in inside a successful answer.
#[derive(Clone, Debug, Default)]
pub struct Lifecycle {
    /// All must hold.
    pub succeeded: Vec<Assertion>,
    /// Any one is enough.
    pub pending: Vec<Assertion>,
    pub failed: Vec<Assertion>,
}

impl Creation {
    pub fn rule(&self, sha256: Sha256) -> Ruling {
        let artifact = match self.artifact() {
            Ok(artifact) => artifact,
            Err(ruling) => return ruling,
        };
        let confidence = match self.attribute(artifact) {
            Err(ruling) if ruling.verdict() == Verdict::Fail => return ruling,
            confidence => confidence,
        };
        let any = |assertions: &[Assertion]| {
            assertions.iter().any(|assertion| assertion.assess(&artifact.state, sha256) == Truth::Holds)
        };
        if any(&self.lifecycle.failed) {
            return Ruling::void(format!("{} exists, but has failed or been withdrawn", artifact.id));
        }
        let ruling = Ruling::assessed(&self.assertions, &artifact.state, sha256, confidence.clone().ok());
        let has_succeeded = Ruling::assessed(&self.lifecycle.succeeded, &artifact.state, sha256, None)
            .verdict()
            == Verdict::Pass;
        match (confidence, &self.listing) {
            _ if ruling.verdict() != Verdict::Pass => ruling,
            (Err(doubt), _) => doubt,
            _ if any(&self.lifecycle.pending) => Ruling::open(format!("{} is still pending", artifact.id)),
            _ if !has_succeeded => Ruling::inconclusive(format!(
                "{} is in a state that is not known to mean success",
                artifact.id
            )),
            (Ok(Confidence::Bounded), _) if !self.accepts_bounded => Ruling::new(
                Verdict::Inconclusive,
                Some(Confidence::Bounded),
                format!("{} bears no marker, so only its id and time tie it to the call", artifact.id),
            ),
            (Ok(Confidence::Exact), Listing::Partial(cause)) => {
                Ruling::open(format!("a duplicate cannot be ruled out: {cause}"))
            }
            (Ok(Confidence::Exact), Listing::Complete { has_named: false }) if self.named.is_some() => {
                Ruling::open("a duplicate cannot be ruled out: the provider's listing has not caught up")
            }
            _ => ruling,
        }
    }

    /// The one artifact that could be the call's.
    fn artifact(&self) -> Result<&Candidate, Ruling> {
        let marked: Vec<_> =
            self.candidates.iter().filter(|candidate| candidate.mark == Mark::Ours).collect();
        let named = self.candidates.iter().find(|candidate| Some(&candidate.id) == self.named.as_ref());
        match (marked.as_slice(), &self.named) {
            ([_, _, ..], _) => Err(Ruling::failed(format!(
                "{} artifacts bear the marker: a duplicate, or a copy",
                marked.len()
            ))),
            ([only], Some(id)) if only.id != *id => {
                Err(Ruling::failed(format!("{id} was named, but the marker is on {}", only.id)))
            }
            ([only], _) => Ok(only),
            ([], _) => named.ok_or_else(|| self.nothing_found()),
        }
    }

    fn nothing_found(&self) -> Ruling {
        match (&self.listing, &self.named) {
            (_, None) if self.is_reported_failed && !matches!(self.listing, Listing::Partial(_)) => {
                Ruling::void("the provider reported an error inside its answer")
            }
            _ if self.may_lag => Ruling::open("it is not there yet"),
            // Some providers also answer "not found" to a reader who may not look.
            (Listing::Partial(cause), _) => {
                Ruling::open(format!("it was not found, and the search was cut short: {cause}"))
            }
            (_, Some(id)) => Ruling::void(format!("{id} does not exist")),
            (Listing::Complete { .. }, None) if self.marker != Marker::Unstamped => {
                Ruling::void("nothing bears the marker")
            }
            (_, None) => Ruling::inconclusive(
                "out of scope: there is no id to read, and no way to search for a marker",
            ),
        }
    }

    fn attribute(&self, artifact: &Candidate) -> Result<Confidence, Ruling> {
        let id = &artifact.id;
        let is_secretly_ours = artifact.mark == Mark::Ours && self.marker == Marker::Secret;
        match (artifact.mark, artifact.created) {
            // An unstamped call may carry an earlier one's marker along, as in sending a draft.
            (Mark::Other, _) if self.marker == Marker::Unstamped => {
                Err(Ruling::inconclusive(format!("{id} bears only an earlier call's marker")))
            }
            (Mark::Other, _) => Err(Ruling::failed(format!("{id} bears another call's marker"))),
            (_, Time::Provider(time) | Time::Settable(time)) if !self.window.contains(&time) => {
                Err(match is_secretly_ours {
                    true => Ruling::inconclusive(format!(
                        "{id} bears the marker, but its time is outside the call's window"
                    )),
                    false => Ruling::failed(format!(
                        "{id} was made {} the window",
                        if time < *self.window.start() { "before" } else { "after" }
                    )),
                })
            }
            (Mark::Ours, Time::Provider(_)) => Ok(Confidence::Exact),
            (Mark::Ours, Time::NotKept) if is_secretly_ours => Ok(Confidence::Exact),
            (Mark::None, Time::Provider(_)) => Ok(Confidence::Bounded),
            (Mark::Ours, _) => Err(Ruling::inconclusive(format!(
                "{id} bears the marker, but has no time that the provider set"
            ))),
            (Mark::None, _) => Err(Ruling::inconclusive(format!(
                "{id} bears no marker, and has no time that the provider set"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every combination of the inputs, against the design's table written out a second time.
    #[test]
    fn nothing_passes_without_earning_its_confidence() {
        let times = [
            Time::Provider(5),
            Time::Provider(-1),
            Time::Provider(11),
            Time::Settable(5),
            Time::Untrusted,
            Time::NotKept,
        ];
        let listings = [
            Listing::NotOffered,
            Listing::Complete { has_named: true },
            Listing::Complete { has_named: false },
            Listing::Partial(String::new()),
        ];
        let mut passes = 0;
        for case in 0..6 * 4 * 3 * 3 * 3 * 2 * 2 * 2 {
            let mut rest = case;
            let mut pick = |choices: usize| (rest % choices, rest /= choices).0;
            let (created, listing, mark) =
                (times[pick(6)], listings[pick(4)].clone(), [Mark::Ours, Mark::Other, Mark::None][pick(3)]);
            let (marker, named) = (
                [Marker::Secret, Marker::Disclosed, Marker::Unstamped][pick(3)],
                [None, Some("a"), Some("missing")][pick(3)],
            );
            let (has_twin, may_lag, accepts_bounded) = (pick(2) == 1, pick(2) == 1, pick(2) == 1);
            let mut candidates = vec![Candidate { id: "a".into(), mark, created, state: Value::Null }];
            candidates.extend(has_twin.then(|| Candidate {
                id: "b".into(),
                mark: Mark::Ours,
                created: Time::Provider(-1),
                state: Value::Null,
            }));
            let creation = Creation {
                named: named.map(Into::into),
                candidates,
                listing: listing.clone(),
                marker,
                window: 0..=10,
                may_lag,
                is_reported_failed: false,
                lifecycle: Lifecycle::default(),
                assertions: Vec::new(),
                accepts_bounded,
            };
            let is_searched = matches!(listing, Listing::NotOffered | Listing::Complete { has_named: true })
                || (named.is_none() && !matches!(listing, Listing::Partial(_)));
            let is_timely =
                created == Time::Provider(5) || (created == Time::NotKept && marker == Marker::Secret);
            let is_exact = mark == Mark::Ours && named != Some("missing") && is_timely && is_searched;
            let is_bounded =
                mark == Mark::None && named == Some("a") && created == Time::Provider(5) && accepts_bounded;
            let has_passed = creation.rule(|_| String::new()).verdict() == Verdict::Pass;
            assert_eq!(has_passed, !has_twin && (is_exact || is_bounded), "{creation:?}");
            passes += usize::from(has_passed);
        }
        assert!(passes > 0);
    }
}
