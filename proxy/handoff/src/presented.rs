//! An envelope from anyone: read strictly, then sealed or checked.

use std::str::FromStr;

use jiff::Timestamp;
use serde_json::{Map, Value};
use uuid::{Uuid, Variant, Version};

use crate::{DataStatus, FREE_SOVEREIGN_KEY, FRESHNESS, HmacKey, Phase, PublicKey, SCHEMA_VERSION, Sealer};
use crate::{canonical, json};

/// Holds only what the seals cover: null members are gone, and anything else unsigned was refused.
#[derive(Clone, Debug)]
pub struct Presented(Map<String, Value>);

impl Presented {
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let value =
            json::parse(bytes).map_err(|error| Code::HandoffInvalid.because(format!("not JSON: {error}")))?;
        Self::from_value(value)
    }

    pub fn from_value(mut value: Value) -> Result<Self, Fault> {
        if let Some(reason) = canonical::unsignable(&value) {
            return Err(Code::PayloadInvalid.because(reason));
        }
        canonical::discard_null_members(&mut value);
        match value {
            Value::Object(members) => Ok(Self(members)),
            _ => Err(Code::HandoffInvalid.because("an envelope is a JSON object")),
        }
    }

    /// Supplies the members that only make sense at the moment of sealing, where they are absent.
    pub fn complete(&mut self, now: Timestamp) {
        let defaults = [
            ("schema_version", SCHEMA_VERSION.to_owned()),
            ("timestamp", format!("{now:.3}")),
            ("nonce", Uuid::new_v4().to_string()),
            ("sovereign_key", FREE_SOVEREIGN_KEY.to_owned()),
        ];
        for (name, value) in defaults {
            self.0.entry(name).or_insert(value.into());
        }
    }

    /// Sets a member of `payload.data`. The envelope must then be sealed again.
    pub fn set_data(&mut self, name: &str, value: Value) {
        if let Some(Value::Object(data)) =
            self.0.get_mut("payload").and_then(|payload| payload.get_mut("data"))
        {
            data.insert(name.into(), value);
        }
    }

    pub fn seal(&mut self, sealer: &Sealer) {
        let seals = sealer.seal(self.signed_bytes().as_bytes());
        self.0.insert("signature".into(), seals.signature.into());
        self.0.insert("hmac".into(), seals.hmac.into());
    }

    /// Everything wrong with the fields, but for their age.
    pub fn shape_faults(&self) -> Vec<Fault> {
        let mut faults = Vec::new();
        let mut require = |holds: bool, code: Code, reason: &str| {
            if !holds {
                faults.push(code.because(reason));
            }
        };
        let is_current = self.text("schema_version") == Some(SCHEMA_VERSION);
        require(is_current, Code::SchemaVersionMismatch, "`schema_version` must be `v6.1.1`");
        require(self.timestamp().is_some(), Code::TimestampInvalid, "`timestamp` must be an RFC 3339 time");
        for field in &CHECKED_FIELDS {
            match self.0.get(field.name) {
                None => require(false, field.missing, &format!("`{}` is missing", field.name)),
                Some(value) if value == "" => {
                    require(false, field.missing, &format!("`{}` is empty", field.name))
                }
                Some(value) => {
                    let reason = format!("`{}` must be {}", field.name, field.expected);
                    require(value.as_str().is_some_and(field.accepts), field.invalid, &reason);
                }
            }
        }
        let workflow_is_named =
            !self.0.contains_key("workflow_id") || self.text("workflow_id").is_some_and(is_name);
        require(workflow_is_named, Code::WorkflowIdInvalid, "`workflow_id` must not be blank");
        require(
            self.payload_is_well_formed(),
            Code::PayloadInvalid,
            "`payload` needs the strings `instruction` and `context`, the object `data` and the list of strings `constraints`",
        );
        for (flag, required, code) in CLEARANCES {
            let cleared = self.member("governance", flag).map_or(!required, |value| value == true);
            require(cleared, code, &format!("`governance.{flag}` must be true"));
        }
        let approval = self.member("governance", "human_approval_required");
        require(
            approval.is_none_or(Value::is_boolean),
            Code::GovernanceInvalid,
            "`governance.human_approval_required` must be true or false",
        );
        faults.extend(self.forbidden_members());
        faults
    }

    fn age_fault(&self, now: Timestamp) -> Option<Fault> {
        let age = now.duration_since(self.timestamp()?);
        let code = if age.is_negative() { Code::TimestampInvalid } else { Code::NonceStale };
        (age.abs() >= FRESHNESS).then(|| code.because("`timestamp` must be less than 300 seconds from now"))
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        self.text("signature")
            .is_some_and(|signature| key.verifies(self.signed_bytes().as_bytes(), signature))
    }

    pub fn bears_hmac_of(&self, key: &HmacKey) -> bool {
        self.text("hmac").is_some_and(|tag| key.verifies(&[self.signed_bytes().as_bytes()], tag.as_bytes()))
    }

    /// Every fault that can be found without the store: shape and age, then signature, then HMAC.
    pub fn check(&self, signer: &PublicKey, hmac: &HmacKey, now: Timestamp) -> Vec<Fault> {
        let mut faults = self.shape_faults();
        faults.extend(self.age_fault(now));
        if !self.is_signed_by(signer) {
            faults.push(
                Code::SignatureInvalid
                    .because("`signature` was not made over this envelope with the source agent's key"),
            );
        }
        if !self.bears_hmac_of(hmac) {
            faults
                .push(Code::HmacInvalid.because("`hmac` was not made over this envelope with this HMAC key"));
        }
        faults
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    pub fn member(&self, section: &str, name: &str) -> Option<&Value> {
        self.0.get(section)?.get(name)
    }

    /// A field such as `phase`, as its type.
    pub fn parsed<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn timestamp(&self) -> Option<Timestamp> {
        self.parsed("timestamp")
    }

    /// One spelling for each nonce, so that a change of case is still a replay.
    pub fn nonce(&self) -> Option<String> {
        Some(self.text("nonce")?.replace('-', "").to_ascii_lowercase())
    }

    pub fn into_value(self) -> Value {
        Value::Object(self.0)
    }

    fn signed_bytes(&self) -> String {
        canonical::without(&self.0, &["signature", "hmac"])
    }

    fn payload_is_well_formed(&self) -> bool {
        let is = |name, test: fn(&Value) -> bool| self.member("payload", name).is_some_and(test);
        is("instruction", Value::is_string)
            && is("context", Value::is_string)
            && is("data", Value::is_object)
            && is("constraints", |list| {
                list.as_array().is_some_and(|items| items.iter().all(Value::is_string))
            })
    }

    fn forbidden_members(&self) -> impl Iterator<Item = Fault> {
        let section = |name| self.0.get(name).and_then(Value::as_object);
        [
            ("", Some(&self.0), TOP_MEMBERS),
            ("payload.", section("payload"), PAYLOAD_MEMBERS),
            ("governance.", section("governance"), GOVERNANCE_MEMBERS),
        ]
        .into_iter()
        .filter_map(|(prefix, members, known)| {
            let stranger = members?.keys().find(|key| !known.contains(&key.as_str()))?;
            Some(
                Code::ForbiddenField
                    .because(format!("`{prefix}{stranger:.80}` is not a member of {SCHEMA_VERSION}")),
            )
        })
    }
}

/// Why an envelope is not admitted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {reason}")]
pub struct Fault {
    pub code: Code,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    HandoffInvalid,
    /// A good envelope, for some other call or agent.
    HandoffMismatch,
    SchemaVersionMismatch,
    TimestampInvalid,
    NonceMissing,
    NonceInvalid,
    NonceStale,
    NonceReplay,
    SourceAgentInvalid,
    TargetAgentInvalid,
    TaskIdInvalid,
    WorkflowIdInvalid,
    PayloadInvalid,
    GovernanceInvalid,
    ZteClearanceDenied,
    SpeClearanceDenied,
    LegalClearanceDenied,
    BudgetClearanceDenied,
    BrandClearanceDenied,
    DataStatusMissing,
    DataStatusInvalid,
    PhaseMissing,
    PhaseInvalid,
    SovereignKeyMissing,
    SovereignKeyInvalid,
    SignatureInvalid,
    HmacInvalid,
    ForbiddenField,
}

impl Code {
    pub fn because(self, reason: impl Into<String>) -> Fault {
        Fault { code: self, reason: reason.into() }
    }
}

/// A required string.
struct Field {
    name: &'static str,
    missing: Code,
    invalid: Code,
    expected: &'static str,
    accepts: fn(&str) -> bool,
}

impl Field {
    const fn name(name: &'static str, code: Code) -> Self {
        Self { name, missing: code, invalid: code, expected: "a string that is not blank", accepts: is_name }
    }
}

fn is_name(text: &str) -> bool {
    !text.trim().is_empty()
}

fn is_long_hex(text: &str) -> bool {
    text.len() >= 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_nonce(text: &str) -> bool {
    let is_v4 = |id: Uuid| id.get_version() == Some(Version::Random) && id.get_variant() == Variant::RFC4122;
    is_long_hex(text) || (text.len() == 36 && Uuid::try_parse(text).is_ok_and(is_v4))
}

const CHECKED_FIELDS: [Field; 7] = [
    Field {
        name: "nonce",
        missing: Code::NonceMissing,
        invalid: Code::NonceInvalid,
        expected: "a version 4 UUID, or 32 or more hex digits",
        accepts: is_nonce,
    },
    Field::name("source_agent", Code::SourceAgentInvalid),
    Field::name("target_agent", Code::TargetAgentInvalid),
    Field::name("task_id", Code::TaskIdInvalid),
    Field {
        name: "DATA_STATUS",
        missing: Code::DataStatusMissing,
        invalid: Code::DataStatusInvalid,
        expected: "REAL, SIMULATED or PARTIAL",
        accepts: |text| text.parse::<DataStatus>().is_ok(),
    },
    Field {
        name: "phase",
        missing: Code::PhaseMissing,
        invalid: Code::PhaseInvalid,
        expected: r#"the string "1" or "2""#,
        accepts: |text| text.parse::<Phase>().is_ok(),
    },
    Field {
        name: "sovereign_key",
        missing: Code::SovereignKeyMissing,
        invalid: Code::SovereignKeyInvalid,
        expected: "`veda_local_free`, `veda_pro_` and 32 or more hex digits, or a licence key",
        accepts: |text| {
            text == FREE_SOVEREIGN_KEY
                || text.starts_with(crate::LICENSE_PREFIX)
                || text.strip_prefix("veda_pro_").is_some_and(is_long_hex)
        },
    },
];

/// Each flag, whether it must be present, and the code when it is not true.
const CLEARANCES: [(&str, bool, Code); 5] = [
    ("zte_cleared", true, Code::ZteClearanceDenied),
    ("spe_chain_passed", true, Code::SpeClearanceDenied),
    ("legal_cleared", true, Code::LegalClearanceDenied),
    ("budget_cleared", true, Code::BudgetClearanceDenied),
    ("brand_cleared", false, Code::BrandClearanceDenied),
];

const TOP_MEMBERS: &[&str] = &[
    "schema_version",
    "timestamp",
    "nonce",
    "source_agent",
    "target_agent",
    "task_id",
    "workflow_id",
    "payload",
    "governance",
    "DATA_STATUS",
    "phase",
    "sovereign_key",
    "signature",
    "hmac",
];
const PAYLOAD_MEMBERS: &[&str] = &["instruction", "context", "data", "constraints"];
const GOVERNANCE_MEMBERS: &[&str] = &[
    "zte_cleared",
    "spe_chain_passed",
    "legal_cleared",
    "budget_cleared",
    "brand_cleared",
    "human_approval_required",
];
