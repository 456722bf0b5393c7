//! The context governor: which memory slices an agent may be given.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::detect::injection;
use crate::governance::Strictness;

/// Whose memory is wanted.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub workflow: &'a str,
    /// Without one, only slices that have no scope are kept.
    pub scope: Option<&'a str>,
}

#[derive(Serialize)]
pub struct Governed {
    /// Most relevant first, each as it was given.
    pub slices: Vec<Value>,
    pub dropped: BTreeMap<Cause, usize>,
    pub tokens: usize,
}

/// In canonical order, for the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Age,
    Injection,
    Malformed,
    Relevance,
    Scope,
    Tokens,
    Workflow,
}

#[derive(Deserialize)]
struct Slice {
    workflow_id: String,
    session_scope: Option<String>,
    content: String,
    created_at: Timestamp,
    relevance_score: f64,
}

pub fn govern(slices: &[Value], audience: Audience<'_>, limits: &Strictness, now: Timestamp) -> Governed {
    let mut governed = Governed { slices: Vec::new(), dropped: BTreeMap::new(), tokens: 0 };
    let mut fit = Vec::new();
    for given in slices {
        match judge(given, audience, limits, now) {
            Ok(relevance) => fit.push((relevance, given)),
            Err(cause) => *governed.dropped.entry(cause).or_default() += 1,
        }
    }
    fit.sort_by(|((left, _), _), ((right, _), _)| right.total_cmp(left));
    for ((_, tokens), given) in fit {
        if governed.tokens + tokens > limits.context_tokens {
            *governed.dropped.entry(Cause::Tokens).or_default() += 1;
        } else {
            governed.tokens += tokens;
            governed.slices.push(given.clone());
        }
    }
    governed
}

/// Its relevance, and its tokens at four bytes each.
fn judge(
    given: &Value,
    audience: Audience<'_>,
    limits: &Strictness,
    now: Timestamp,
) -> Result<(f64, usize), Cause> {
    let slice = Slice::deserialize(given).map_err(|_| Cause::Malformed)?;
    let age = now.duration_since(slice.created_at);
    let text = given.to_string();
    let faults = [
        (slice.workflow_id != audience.workflow, Cause::Workflow),
        (slice.session_scope.is_some() && slice.session_scope.as_deref() != audience.scope, Cause::Scope),
        (age < -CLOCK_SKEW || age.unsigned_abs() > limits.context_age, Cause::Age),
        (slice.relevance_score < limits.least_relevance, Cause::Relevance),
        (injection::find(text.as_bytes()).is_some(), Cause::Injection),
    ];
    match faults.into_iter().find(|(applies, _)| *applies) {
        Some((_, cause)) => Err(cause),
        None => Ok((
            slice.relevance_score,
            slice.content.len().max(text.len().saturating_sub(FREE_BYTES)).div_ceil(4),
        )),
    }
}

const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);
/// For a slice's id, scope and the like. More beside its content counts as content.
const FREE_BYTES: usize = 512;
