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
}

impl Ruling {
    pub fn inconclusive(reason: impl Into<String>) -> Self {
        Self { verdict: Verdict::Inconclusive, confidence: None, reason: reason.into() }
    }

    /// Judges the state that the proxy read after a call whose earlier state it had also read.
    pub fn witnessed(assertions: &[Assertion], after: &Value, sha256: Sha256) -> Self {
        if assertions.is_empty() {
            return Self::inconclusive("nothing says what this call should have done");
        }
        Self::assessed(assertions, after, sha256, Confidence::Witnessed)
    }

    /// One broken assertion fails, whatever else is unknown.
    pub(crate) fn assessed(
        assertions: &[Assertion],
        state: &Value,
        sha256: Sha256,
        confidence: Confidence,
    ) -> Self {
        let mut ruling = Self {
            verdict: Verdict::Pass,
            confidence: Some(confidence),
            reason: "the state is as intended".into(),
        };
        for assertion in assertions {
            match assertion.assess(state, sha256) {
                Truth::Broken => {
                    return Self {
                        verdict: Verdict::Fail,
                        confidence: Some(confidence),
                        reason: format!("{} is not as intended", assertion.path),
                    };
                }
                Truth::Unknown(why) if ruling.verdict == Verdict::Pass => {
                    ruling = Self::inconclusive(format!("{}: {why}", assertion.path))
                }
                Truth::Unknown(_) | Truth::Holds => {}
            }
        }
        ruling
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
            Ruling::witnessed(&assertions, &Value::Bool(true), |_| String::new()).verdict()
        };
        assert_eq!(verdict(&[Exists]), Verdict::Pass);
        assert_eq!(verdict(&[]), Verdict::Inconclusive);
        assert_eq!(verdict(&[Unknown, Exists]), Verdict::Inconclusive);
        assert_eq!(verdict(&[Unknown, Absent]), Verdict::Fail);
    }
}
