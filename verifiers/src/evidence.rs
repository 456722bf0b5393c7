//! All that a verdict rests on. Judging reads nothing else, so it can be done again at any time.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use veda_verdict::{Ruling, Truth};

use crate::expectation::observed;
use crate::{Expectation, sha256};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Evidence {
    /// The proxy read the state before the call and after it.
    Witnessed { expect: Vec<Expectation>, after: Value, changed: bool },
    /// The state could not be read.
    Unavailable { cause: String },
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
    pub fn ruling(&self) -> Ruling {
        match self {
            Self::Witnessed { expect, after, .. } => Ruling::witnessed(
                &expect.iter().map(Expectation::assertion).collect::<Vec<_>>(),
                &observed(after),
                sha256,
            ),
            Self::Unavailable { cause } => Ruling::inconclusive(cause),
        }
    }

    pub fn judgements(&self) -> Vec<Judgement> {
        match self {
            Self::Witnessed { expect, after, .. } => Judgement::all(expect, after),
            Self::Unavailable { .. } => Vec::new(),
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
