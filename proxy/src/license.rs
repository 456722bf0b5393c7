//! Licence keys. They decide only which `veda_pro_` sovereign keys an envelope may bear: no feature depends on one.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use veda_handoff::{HmacKey, LICENSE_PREFIX};

/// Fields are in canonical order.
#[derive(Serialize, Deserialize)]
pub(crate) struct License {
    pub(crate) customer_id: String,
    pub(crate) expires_at: Timestamp,
    pub(crate) issued_at: Timestamp,
    pub(crate) license_id: String,
    pub(crate) license_version: String,
    pub(crate) plan: String,
}

impl License {
    pub(crate) fn to_key(&self, secret: &HmacKey) -> serde_json::Result<String> {
        let claims = BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self)?);
        Ok(format!("{LICENSE_PREFIX}{claims}.{}", const_hex::encode(secret.tag(claims.as_bytes()))))
    }

    pub(crate) fn from_key(key: &str, secret: &HmacKey, now: Timestamp) -> Result<Self, String> {
        let parts = key.trim().strip_prefix(LICENSE_PREFIX).and_then(|rest| rest.split_once('.'));
        let (claims, tag) = parts.ok_or("it is not a licence key")?;
        if !secret.verifies(&[claims.as_bytes()], tag.as_bytes()) {
            return Err("it was not issued under this VEDA_LICENSE_SECRET".into());
        }
        let claims = BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap_or_default();
        match serde_json::from_slice::<Self>(&claims)
            .map_err(|error| format!("its claims cannot be read: {error}"))?
        {
            license if license.expires_at <= now => Err(format!("it expired at {}", license.expires_at)),
            license => Ok(license),
        }
    }
}
