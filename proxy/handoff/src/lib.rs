//! HANDOFF_JSON v6.1.1: the envelope that describes one call, sealed with Ed25519 and HMAC-SHA256.
//!
//! [`Envelope`] is the fixed shape that the proxy seals for every call. [`Presented`] is an
//! envelope from anyone else, with any JSON inside it.

pub mod canonical;
mod envelope;
pub mod json;
mod keys;
mod presented;

pub use envelope::{DataStatus, Envelope, Governance, Payload, Phase, Seals};
pub use keys::{HmacKey, KeyError, PublicKey, Sealer};
pub use presented::{Code, Fault, Presented};

pub const SCHEMA_VERSION: &str = "v6.1.1";
/// Of an envelope that would be admitted.
pub const JSON_SCHEMA: &str = include_str!("envelope.schema.json");
/// How a licence key starts. One may stand as a sovereign key.
pub const LICENSE_PREFIX: &str = "veda_pro_v1.";
pub const FREE_SOVEREIGN_KEY: &str = "veda_local_free";

/// An envelope is fresh while its timestamp is less than this far from now, either way.
pub const FRESHNESS: jiff::SignedDuration = jiff::SignedDuration::from_secs(300);
