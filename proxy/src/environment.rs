//! The `VEDA_*` variables that hold secrets or change how strict veda is.

use std::env::{self, VarError};

use anyhow::{Result, bail};

/// A fault in how veda was called or configured: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);

macro_rules! usage {
    ($($format:tt)*) => { anyhow::Error::from($crate::environment::Usage(format!($($format)*))) };
}
pub(crate) use usage;

#[derive(Clone, Default)]
pub(crate) struct Environment {
    pub(crate) is_production: bool,
    /// Nothing in the home outlives the pod.
    pub(crate) is_home_ephemeral: bool,
    pub(crate) hmac_key: Option<String>,
    /// One a line, oldest first.
    pub(crate) retired_hmac_keys: Option<String>,
    /// In PEM, for processes that share no home.
    pub(crate) signing_key: Option<String>,
    pub(crate) license_secret: Option<veda_handoff::HmacKey>,
    /// The one browser origin that may call the admin port.
    pub(crate) cors_origin: Option<String>,
}

impl Environment {
    pub(crate) fn mode(&self) -> &'static str {
        if self.is_production { "production" } else { "development" }
    }
    pub(crate) fn read() -> Result<Self> {
        let is_production = match variable("VEDA_RUNTIME_MODE")?
            .map(|mode| mode.trim().to_lowercase())
            .as_deref()
        {
            Some("production") => true,
            None | Some("development" | "local" | "test") => false,
            Some(other) => bail!(usage!("VEDA_RUNTIME_MODE is `{other}`; use `production` or `development`")),
        };
        let hmac_key = variable("VEDA_HMAC_KEY")?;
        if is_production && hmac_key.is_none() {
            bail!(usage!("VEDA_HMAC_KEY_REQUIRED: in production, set VEDA_HMAC_KEY to a long random secret"));
        }
        let cors_origin = variable("VEDA_API_CORS_ORIGIN")?
            .map(|origin| origin.trim().trim_end_matches('/').to_lowercase());
        if cors_origin.as_ref().is_some_and(|origin| origin.contains('*')) {
            bail!(usage!(
                "VEDA_API_CORS_ORIGIN_WILDCARD_DENIED: set VEDA_API_CORS_ORIGIN to one origin, such as https://console.example.com"
            ));
        }
        let license_secret =
            variable("VEDA_LICENSE_SECRET")?.map(|secret| veda_handoff::HmacKey::new(secret.as_bytes()));
        let (retired_hmac_keys, signing_key) =
            (variable("VEDA_RETIRED_HMAC_KEYS")?, variable("VEDA_SIGNING_KEY")?);
        Ok(Self {
            is_production,
            is_home_ephemeral: variable("VEDA_HOME_IS_EPHEMERAL")?
                .is_some_and(|flag| !["false", "0"].contains(&flag.trim().to_lowercase().as_str())),
            hmac_key,
            retired_hmac_keys,
            signing_key,
            license_secret,
            cors_origin,
        })
    }
}

/// A blank variable counts as unset.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value).filter(|value| !value.trim().is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(usage!("{name} is not UTF-8")),
    }
}

/// Who runs this command, as records name them.
pub(crate) fn operator_name() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| variable(name).ok().flatten());
    format!("operator:{}", user.unwrap_or_else(|| format!("uid-{}", rustix::process::getuid().as_raw())))
}

/// Never passed on to an agent or a wrapped server.
pub(crate) const SECRET_VARIABLES: [&str; 5] = [
    "VEDA_HMAC_KEY",
    "VEDA_RETIRED_HMAC_KEYS",
    "VEDA_SIGNING_KEY",
    "VEDA_DATABASE_URL",
    "VEDA_LICENSE_SECRET",
];
