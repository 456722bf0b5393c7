//! The envelope that the proxy itself seals.
//!
//! Fields are declared in canonical order, so plain serialisation *is* the canonical form and
//! nothing is sorted per call. The `data` type must keep to the same rule.

use serde::Serialize;
use uuid::Uuid;

use crate::Sealer;

#[derive(Serialize)]
pub struct Envelope<'a, Data> {
    #[serde(rename = "DATA_STATUS")]
    pub data_status: DataStatus,
    pub governance: Governance,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hmac: Option<String>,
    pub nonce: Uuid,
    pub payload: Payload<'a, Data>,
    pub phase: Phase,
    pub schema_version: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
    pub source_agent: &'a str,
    pub sovereign_key: &'static str,
    pub target_agent: &'a str,
    pub task_id: &'a str,
    pub timestamp: &'a str,
    pub workflow_id: &'a str,
}

impl<Data: Serialize> Envelope<'_, Data> {
    /// Sets `signature` and `hmac`.
    pub fn seal(mut self, sealer: &Sealer) -> serde_json::Result<Self> {
        (self.signature, self.hmac) = (None, None);
        let mut canonical = Vec::with_capacity(1024);
        serde_json::to_writer(&mut canonical, &self)?;
        let seals = sealer.seal(&canonical);
        (self.signature, self.hmac) = (Some(seals.signature), Some(seals.hmac));
        Ok(self)
    }
}

#[derive(Serialize)]
pub struct Payload<'a, Data> {
    pub constraints: &'a [&'a str],
    pub context: &'a str,
    pub data: Data,
    pub instruction: &'a str,
}

/// Which gates the call passed.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Governance {
    pub budget_cleared: bool,
    pub legal_cleared: bool,
    pub spe_chain_passed: bool,
    pub zte_cleared: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::EnumString)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum DataStatus {
    #[default]
    Real,
    Simulated,
    Partial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::EnumString)]
pub enum Phase {
    /// Decide, and do not forward.
    #[serde(rename = "1")]
    #[strum(serialize = "1")]
    Plan,
    #[default]
    #[serde(rename = "2")]
    #[strum(serialize = "2")]
    Execute,
}

pub struct Seals {
    pub signature: String,
    pub hmac: String,
}
