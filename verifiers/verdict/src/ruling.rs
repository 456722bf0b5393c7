//! A verdict, with how sure it is and why.

use crate::{Assertion, Sha256, Truth, Value};

/// Ordered from best to worst: the verdict on several things is the greatest of theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Pass,
    Inconclusive,
    Fail,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Inconclusive => "INCONCLUSIVE",
            Self::Fail => "FAIL",
        }
    }
}

/// What ties the observed state to the call. Ordered from strongest to weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    /// The provider holds this call's marker on exactly one artifact, created in the window.
    Exact,
    /// The proxy read the state before, forwarded the call, and read the state after.
    Witnessed,
    /// An id, and a time that the provider set inside the window.
    Bounded,
}

impl Confidence {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Exact => "EXACT",
            Self::Witnessed => "WITNESSED",
            Self::Bounded => "BOUNDED",
        }
    }
}

/// Only this crate makes one that passes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruling {
    verdict: Verdict,
    confidence: Option<Confidence>,
    reason: String,
    /// Asking again later may give another verdict.
    is_open: bool,
    /// The call is known to have left nothing behind.
    is_void: bool,
}

impl Ruling {
    pub fn inconclusive(reason: impl Into<String>) -> Self {
        Self::new(Verdict::Inconclusive, None, reason)
    }

    /// Inconclusive for now.
    pub fn open(reason: impl Into<String>) -> Self {
        Self { is_open: true, ..Self::inconclusive(reason) }
    }

    pub fn failed(reason: impl Into<String>) -> Self {
        Self::new(Verdict::Fail, None, reason)
    }

    /// Failed, and left nothing behind.
    pub fn void(reason: impl Into<String>) -> Self {
        Self { is_void: true, ..Self::failed(reason) }
    }

    /// Judges the state that the proxy read after a call whose earlier state it had also read.
    pub fn witnessed(assertions: &[Assertion], after: &Value, has_changed: bool, sha256: Sha256) -> Self {
        if assertions.is_empty() {
            return Self::inconclusive("nothing says what this call should have done");
        }
        let ruling = Self::assessed(assertions, after, sha256, Some(Confidence::Witnessed));
        Self { is_void: !has_changed && ruling.verdict != Verdict::Inconclusive, ..ruling }
    }

    /// State that a contract asks about for its own sake, without tying it to any call.
    pub fn observed() -> Self {
        Self::new(Verdict::Pass, None, "observed")
    }

    /// One broken assertion fails, whatever else is unknown.
    pub(crate) fn assessed(
        assertions: &[Assertion],
        state: &Value,
        sha256: Sha256,
        confidence: Option<Confidence>,
    ) -> Self {
        let mut ruling = Self::new(Verdict::Pass, confidence, "the state is as intended");
        for assertion in assertions {
            let field = if assertion.path.is_empty() { "the state" } else { &assertion.path };
            match assertion.assess(state, sha256) {
                Truth::Broken => {
                    return Self::new(Verdict::Fail, confidence, format!("{field} is not as intended"));
                }
                Truth::Unknown(why) if ruling.verdict == Verdict::Pass => {
                    ruling = Self::inconclusive(format!("{field}: {why}"))
                }
                Truth::Unknown(_) | Truth::Holds => {}
            }
        }
        ruling
    }

    pub(crate) fn new(verdict: Verdict, confidence: Option<Confidence>, reason: impl Into<String>) -> Self {
        Self { verdict, confidence, reason: reason.into(), is_open: false, is_void: false }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    pub fn confidence(&self) -> Option<Confidence> {
        self.confidence
    }

    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn is_void(&self) -> bool {
        self.is_void
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Predicate::{self, Absent, Exists, Unknown};

    #[test]
    fn doubt_never_passes_and_never_hides_a_failure() {
        let verdict = |predicates: &[Predicate]| {
            let assertions: Vec<_> = predicates
                .iter()
                .map(|predicate| Assertion { path: String::new(), predicate: predicate.clone() })
                .collect();
            Ruling::witnessed(&assertions, &Value::Bool(true), true, |_| String::new()).verdict()
        };
        assert_eq!(verdict(&[Exists]), Verdict::Pass);
        assert_eq!(verdict(&[]), Verdict::Inconclusive);
        assert_eq!(verdict(&[Unknown, Exists]), Verdict::Inconclusive);
        assert_eq!(verdict(&[Unknown, Absent]), Verdict::Fail);
    }
}
