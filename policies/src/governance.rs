//! Governance packs and execution profiles: named sets of numbers. A pack is a starting point, and
//! no claim of compliance with any law.

use std::time::Duration;

use crate::risk::{CRITICAL, DEFAULT_CEILING, HIGH, MEDIUM};

#[derive(Clone, Copy, Debug)]
pub struct Strictness {
    pub context_tokens: usize,
    pub context_age: Duration,
    pub least_relevance: f64,
    /// Every write that cannot be undone waits for a person.
    pub needs_approval: bool,
    pub max_risk: u8,
    /// How often a call that failed may be repeated.
    pub retries: u32,
}

impl Default for Strictness {
    fn default() -> Self {
        Self { max_risk: DEFAULT_CEILING, retries: 9, ..STANDARD }
    }
}

impl Strictness {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            context_tokens: self.context_tokens.min(other.context_tokens),
            context_age: self.context_age.min(other.context_age),
            least_relevance: self.least_relevance.max(other.least_relevance),
            needs_approval: self.needs_approval || other.needs_approval,
            max_risk: self.max_risk.min(other.max_risk),
            retries: self.retries.min(other.retries),
        }
    }

    const fn new(
        tokens: usize,
        hours: u64,
        relevance: f64,
        approval: bool,
        refused_from: u8,
        retries: u32,
    ) -> Self {
        Self {
            context_tokens: tokens,
            context_age: Duration::from_secs(hours * 3600),
            least_relevance: relevance,
            needs_approval: approval,
            max_risk: refused_from - 1,
            retries,
        }
    }
}

const STANDARD: Strictness = Strictness::new(800, 24, 0.70, false, CRITICAL, 3);

pub(crate) const PACKS: [(&str, Strictness); 5] = [
    ("standard", STANDARD),
    ("financial_services", Strictness::new(500, 12, 0.85, true, HIGH, 1)),
    ("healthcare", Strictness::new(600, 8, 0.90, true, MEDIUM, 1)),
    ("government", Strictness::new(400, 6, 0.90, true, MEDIUM, 0)),
    ("enterprise_strict", Strictness::new(300, 4, 0.95, true, MEDIUM, 0)),
];

#[derive(Clone, Copy, Debug, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Profile {
    LocalSafe,
    Standard,
    ProCloud,
}

/// How much may go on at once.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub agents: usize,
    pub tool_calls: usize,
    pub model_calls: usize,
    /// The rest after each model call.
    pub cooldown: Duration,
}

impl Profile {
    pub fn capacity(self) -> Capacity {
        let (agents, tool_calls, model_calls, seconds) = match self {
            Self::LocalSafe => (1, 1, 1, 8),
            Self::Standard => (4, 4, 4, 0),
            Self::ProCloud => (16, 32, 24, 0),
        };
        Capacity { agents, tool_calls, model_calls, cooldown: Duration::from_secs(seconds) }
    }
}
