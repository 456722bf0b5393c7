//! A ledger line, as far as the index needs it.

use std::borrow::Cow;

use serde::Deserialize;
use uuid::Uuid;

#[derive(Deserialize)]
pub(crate) struct Span<'a> {
    #[serde(borrow)]
    pub(crate) agent_name: Cow<'a, str>,
    pub(crate) event_type: &'a str,
    #[serde(borrow)]
    pub(crate) metadata: Metadata<'a>,
    pub(crate) span_id: &'a str,
    pub(crate) status: &'a str,
    pub(crate) step_id: Option<Uuid>,
    pub(crate) timestamp: &'a str,
    pub(crate) workflow_id: &'a str,
}

impl Span<'_> {
    pub(crate) fn time(&self) -> jiff::Timestamp {
        self.timestamp.parse().unwrap_or_default()
    }
}

/// The members of every kind of span, together.
#[derive(Deserialize)]
pub(crate) struct Metadata<'a> {
    pub(crate) by: Option<String>,
    pub(crate) micros: Option<u64>,
    pub(crate) risk: Option<Risk>,
    pub(crate) subject: Option<String>,
    pub(crate) trace: Option<&'a str>,
    pub(crate) code: Option<&'a str>,
    pub(crate) confidence: Option<&'a str>,
    pub(crate) decision: Option<&'a str>,
    #[serde(borrow)]
    pub(crate) handoff: Option<Envelope<'a>>,
    pub(crate) outcome: Option<&'a str>,
    pub(crate) rule: Option<String>,
    pub(crate) status: Option<u16>,
    pub(crate) verdict: Option<&'a str>,
}

#[derive(Deserialize)]
pub(crate) struct Envelope<'a> {
    pub(crate) nonce: &'a str,
    #[serde(borrow)]
    pub(crate) payload: Payload<'a>,
    pub(crate) phase: &'a str,
    #[serde(borrow)]
    pub(crate) target_agent: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) task_id: Cow<'a, str>,
}

#[derive(Deserialize)]
pub(crate) struct Payload<'a> {
    #[serde(borrow)]
    pub(crate) context: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) data: Data<'a>,
    #[serde(borrow)]
    pub(crate) instruction: Cow<'a, str>,
}

#[derive(Deserialize)]
pub(crate) struct Data<'a> {
    pub(crate) approver: Option<String>,
    pub(crate) effect: &'a str,
    pub(crate) parent: Option<&'a str>,
}

#[derive(Deserialize)]
pub(crate) struct Risk {
    pub(crate) score: u8,
}
