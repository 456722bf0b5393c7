//! All that a verdict rests on. Judging reads nothing else, so it can be done again at any time.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use veda_verdict::{Candidate, Creation, Lifecycle, Listing, Mark, Marker, Ruling, Time, Truth, Verdict};

use crate::expectation::observed;
use crate::{Expectation, Trouble, sha256};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Evidence {
    /// The proxy read the state before the call and after it.
    Witnessed { expect: Vec<Expectation>, after: Value, changed: bool, may_lag: bool },
    /// The provider was asked for an artifact, and for others with the same marker.
    Marked(Box<Marked>),
    /// State that a contract asks about for its own sake.
    Observed { state: Value },
    /// It is known that nothing came of the call.
    Void { cause: String },
    /// The state could not be read.
    Unavailable { cause: String, is_transient: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Marked {
    pub(crate) named: Option<String>,
    pub(crate) marker: Option<String>,
    pub(crate) stamping: Stamping,
    /// The named artifact first, if it exists.
    pub(crate) candidates: Vec<Sighting>,
    pub(crate) coverage: Coverage,
    pub(crate) is_listed: bool,
    /// How many listed artifacts were rejected for not bearing the marker.
    pub(crate) passed_over: usize,
    pub(crate) window: (i64, i64),
    pub(crate) keeps_time: bool,
    pub(crate) is_time_settable: bool,
    pub(crate) may_lag: bool,
    pub(crate) is_reported_failed: bool,
    pub(crate) succeeded: Vec<Expectation>,
    pub(crate) pending: Vec<Expectation>,
    pub(crate) failed: Vec<Expectation>,
    pub(crate) expect: Vec<Expectation>,
    pub(crate) accepts_bounded: bool,
}

/// An artifact that was considered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sighting {
    pub id: String,
    pub markers: Vec<String>,
    /// Milliseconds since 1970.
    pub created: Option<i64>,
    pub state: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stamping {
    Secret,
    Disclosed,
    Unstamped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Coverage {
    NotOffered,
    Complete,
    Partial(String),
}

/// One expectation, beside what was found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Judgement {
    pub path: String,
    pub predicate: String,
    pub expected: Value,
    pub actual: Value,
    /// Null where it is not known.
    pub holds: Option<bool>,
}

impl Evidence {
    pub fn unavailable(cause: impl Into<String>) -> Self {
        Self::Unavailable { cause: cause.into(), is_transient: false }
    }

    /// Something that a contract found without a recipe, and that a run's `marker` or `window` must tie to the run.
    pub fn sighted(
        sighting: Sighting,
        marker: String,
        window: Option<(i64, i64)>,
        accepts_bounded: bool,
    ) -> Self {
        Self::Marked(Box::new(Marked {
            named: Some(sighting.id.clone()),
            marker: Some(marker),
            // What cannot change once it is made, and so has no window, is no older than its marker.
            stamping: if window.is_some() { Stamping::Disclosed } else { Stamping::Secret },
            candidates: vec![sighting],
            coverage: Coverage::NotOffered,
            is_listed: true,
            passed_over: 0,
            window: window.unwrap_or_default(),
            keeps_time: window.is_some(),
            is_time_settable: false,
            may_lag: false,
            is_reported_failed: false,
            succeeded: Vec::new(),
            pending: Vec::new(),
            failed: Vec::new(),
            expect: Vec::new(),
            accepts_bounded,
        }))
    }

    pub fn ruling(&self) -> Ruling {
        match self {
            Self::Witnessed { expect, after, changed, may_lag } => {
                match Ruling::witnessed(&Expectation::assertions(expect), &observed(after), *changed, sha256)
                {
                    ruling if *may_lag && ruling.verdict() == Verdict::Fail => {
                        Ruling::open("the change does not show yet")
                    }
                    ruling => ruling,
                }
            }
            Self::Marked(marked) => marked.creation().rule(sha256),
            Self::Observed { .. } => Ruling::observed(),
            Self::Void { cause } => Ruling::void(cause),
            Self::Unavailable { cause, is_transient: true } => Ruling::open(cause),
            Self::Unavailable { cause, .. } => Ruling::inconclusive(cause),
        }
    }

    /// The state of the artifact in question.
    pub fn state(&self) -> Option<&Value> {
        match self {
            Self::Witnessed { after: state, .. } | Self::Observed { state } => Some(state),
            Self::Marked(marked) => marked.candidates.first().map(|candidate| &candidate.state),
            Self::Void { .. } | Self::Unavailable { .. } => None,
        }
    }

    /// Whether the one artifact found is beyond doubt the call's own, whatever else is wrong with it.
    pub fn is_attributed(&self) -> bool {
        let Self::Marked(marked) = self else { return false };
        let alone = Marked {
            candidates: marked.candidates.iter().take(1).cloned().collect(),
            ..Marked::clone(marked)
        };
        let creation = Creation {
            listing: Listing::NotOffered,
            lifecycle: Lifecycle::default(),
            assertions: Vec::new(),
            accepts_bounded: true,
            ..alone.creation()
        };
        creation.rule(sha256).verdict() == Verdict::Pass
    }

    /// Whether what was read is known not to be what the call asked for, and so may be someone else's work.
    pub fn is_contradicted(&self) -> bool {
        let lacks_marker = matches!(self, Self::Marked(_)) && !self.is_attributed();
        lacks_marker || self.judgements().iter().any(|judgement| judgement.holds == Some(false))
    }

    pub fn judgements(&self) -> Vec<Judgement> {
        let expectations = match self {
            Self::Witnessed { expect, .. } => expect.clone(),
            Self::Marked(marked) => [marked.expect.as_slice(), &marked.succeeded].concat(),
            _ => Vec::new(),
        };
        self.state().map(|state| Judgement::all(&expectations, state)).unwrap_or_default()
    }

    /// Each artifact that was considered, and what was made of it.
    pub fn candidates(&self) -> Vec<(String, String)> {
        let Self::Marked(marked) = self else { return Vec::new() };
        let each = marked.creation().candidates.into_iter().map(|candidate| {
            let mark = match candidate.mark {
                Mark::Ours => "bears the marker",
                Mark::Other => "bears another call's marker",
                Mark::None => "bears no marker",
            };
            let time = match candidate.created {
                Time::Provider(time) | Time::Settable(time)
                    if (marked.window.0..=marked.window.1).contains(&time) =>
                {
                    ", made inside the window"
                }
                Time::Provider(_) | Time::Settable(_) => ", made outside the window",
                Time::Untrusted => ", with no time that the provider set",
                Time::NotKept => "",
            };
            (candidate.id, format!("{mark}{time}"))
        });
        each.chain(
            (marked.passed_over > 0)
                .then(|| (format!("{} more", marked.passed_over), "listed, without the marker".into())),
        )
        .collect()
    }

    /// Passes every state and expected value through `mask`, which is given the key that it is under.
    /// Done before judging, so that the evidence that is kept gives the same verdict.
    pub fn mask(&mut self, mask: &dyn Fn(&str, &mut Value)) {
        match self {
            Self::Witnessed { expect, after, .. } => {
                mask("", after);
                Expectation::mask_all(expect, mask);
            }
            Self::Marked(marked) => {
                marked.candidates.truncate(MAX_CANDIDATES);
                marked.candidates.iter_mut().for_each(|candidate| mask("", &mut candidate.state));
                Expectation::mask_all(&mut marked.expect, mask);
            }
            Self::Observed { state } => mask("", state),
            Self::Void { .. } | Self::Unavailable { .. } => {}
        }
    }
}

impl From<Trouble> for Evidence {
    fn from(trouble: Trouble) -> Self {
        Self::Unavailable { cause: trouble.cause, is_transient: trouble.is_transient }
    }
}

impl Marked {
    fn creation(&self) -> Creation {
        let candidate = |sighting: &Sighting| Candidate {
            id: sighting.id.clone(),
            mark: match &self.marker {
                Some(marker) if sighting.markers.contains(marker) => Mark::Ours,
                _ if sighting.markers.is_empty() => Mark::None,
                _ => Mark::Other,
            },
            created: match sighting.created {
                _ if !self.keeps_time => Time::NotKept,
                Some(time) if self.is_time_settable => Time::Settable(time),
                time => time.map_or(Time::Untrusted, Time::Provider),
            },
            state: observed(&sighting.state),
        };
        let [succeeded, pending, failed, assertions] =
            [&self.succeeded, &self.pending, &self.failed, &self.expect]
                .map(|list| Expectation::assertions(list));
        Creation {
            named: self.named.clone(),
            candidates: self.candidates.iter().map(candidate).collect(),
            listing: match &self.coverage {
                Coverage::NotOffered => Listing::NotOffered,
                Coverage::Complete => Listing::Complete { has_named: self.is_listed },
                Coverage::Partial(cause) => Listing::Partial(cause.clone()),
            },
            marker: match self.stamping {
                Stamping::Secret => Marker::Secret,
                Stamping::Disclosed => Marker::Disclosed,
                Stamping::Unstamped => Marker::Unstamped,
            },
            window: self.window.0..=self.window.1,
            may_lag: self.may_lag,
            is_reported_failed: self.is_reported_failed,
            lifecycle: Lifecycle { succeeded, pending, failed },
            assertions,
            accepts_bounded: self.accepts_bounded,
        }
    }
}

impl Judgement {
    pub(crate) fn all(expectations: &[Expectation], state: &Value) -> Vec<Self> {
        let judge = |expectation: &Expectation| Self {
            path: expectation.path.clone(),
            predicate: expectation.predicate.clone(),
            expected: expectation.operand.clone().into(),
            actual: state.pointer(&expectation.path).cloned().into(),
            holds: match expectation.assess(state) {
                Truth::Unknown(_) => None,
                truth => Some(truth == Truth::Holds),
            },
        };
        expectations.iter().map(judge).collect()
    }
}

/// Two are enough to fail.
const MAX_CANDIDATES: usize = 10;
