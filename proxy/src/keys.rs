//! The keys in a home, each made on first use.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use veda_certs::Authority;
use veda_handoff::{HmacKey, Sealer};

use crate::environment::Environment;
use crate::home::{Home, replace_file};

pub(crate) struct Keys {
    pub(crate) sealer: Sealer,
    /// For digests of arguments and evidence, which could otherwise be guessed from the chain.
    pub(crate) digests: HmacKey,
    pub(crate) markers: HmacKey,
}

impl Keys {
    pub(crate) fn open(home: &Home, environment: &Environment) -> Result<Self> {
        let signing = home.read_or_make(SIGNING_KEY, || Ok(veda_certs::generate_signing_key()?))?;
        let seed = veda_certs::signing_seed(&signing)
            .with_context(|| home.join(SIGNING_KEY).display().to_string())?;
        let secret = match &environment.hmac_key {
            Some(secret) => secret.clone(),
            None => {
                home.read_or_make("keys/hmac.key", || Ok(veda_certs::generate_secret()?))?.trim().to_owned()
            }
        };
        anyhow::ensure!(!secret.is_empty(), "{} is empty", home.join("keys/hmac.key").display());
        let hmac = HmacKey::new(secret.as_bytes());
        Ok(Self {
            digests: hmac.derive("veda digests"),
            markers: hmac.derive("veda markers"),
            sealer: Sealer::new(&seed, hmac)?,
        })
    }

    pub(crate) fn digest(&self, bytes: &[u8]) -> String {
        const_hex::encode(self.digests.tag(bytes))
    }
}

/// The home's certificate authority.
pub(crate) struct Interception {
    /// The file that clients must trust.
    pub(crate) certificate: PathBuf,
    key: String,
    authority: OnceLock<Authority>,
}

impl Interception {
    pub(crate) fn open(home: &Home) -> Result<Self> {
        let certificate = home.join("ca.pem");
        // The key is written last, so a key always has its certificate.
        let key = home.read_or_make("keys/ca.key", || {
            let made = Authority::generate()?;
            replace_file(&certificate, made.certificate.as_bytes()).map(|()| made.key)
        })?;
        anyhow::ensure!(
            certificate.exists(),
            "{} is missing; remove keys/ca.key beside it to make a new authority",
            certificate.display()
        );
        Ok(Self { certificate, key, authority: OnceLock::new() })
    }

    /// Made ready on first use, which keeps start-up quick.
    pub(crate) fn authority(&self) -> Result<&Authority> {
        if let Some(authority) = self.authority.get() {
            return Ok(authority);
        }
        let authority = Authority::from_key(&self.key)?;
        Ok(self.authority.get_or_init(|| authority))
    }
}

const SIGNING_KEY: &str = "keys/signing.key";
