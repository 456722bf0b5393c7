//! A ledger line, as far as the index needs it.

use std::borrow::Cow;

use serde::Deserialize;
use uuid::Uuid;

#[derive(Deserialize)]
pub(super) struct Span<'a> {
    #[serde(borrow)]
    pub(super) agent_name: Cow<'a, str>,
    pub(super) event_type: &'a str,
    #[serde(borrow)]
    pub(super) metadata: Metadata<'a>,
    pub(super) step_id: Option<Uuid>,
    pub(super) timestamp: &'a str,
    pub(super) workflow_id: &'a str,
}

/// The members of every kind of span, together.
#[derive(Deserialize)]
pub(super) struct Metadata<'a> {
    pub(super) code: Option<&'a str>,
    pub(super) confidence: Option<&'a str>,
    pub(super) decision: Option<&'a str>,
    #[serde(borrow)]
    pub(super) handoff: Option<Envelope<'a>>,
    pub(super) outcome: Option<&'a str>,
    pub(super) rule: Option<String>,
    pub(super) status: Option<u16>,
    pub(super) verdict: Option<&'a str>,
}

#[derive(Deserialize)]
pub(super) struct Envelope<'a> {
    pub(super) nonce: &'a str,
    #[serde(borrow)]
    pub(super) payload: Payload<'a>,
    pub(super) phase: &'a str,
    #[serde(borrow)]
    pub(super) task_id: Cow<'a, str>,
}

#[derive(Deserialize)]
pub(super) struct Payload<'a> {
    #[serde(borrow)]
    pub(super) context: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) data: Data<'a>,
    #[serde(borrow)]
    pub(super) instruction: Cow<'a, str>,
}

#[derive(Deserialize)]
pub(super) struct Data<'a> {
    pub(super) effect: &'a str,
    pub(super) parent: Option<&'a str>,
}
