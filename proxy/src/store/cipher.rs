//! What a fleet's database holds of calls' content is encrypted, under a key that it never sees.

use aws_lc_rs::aead::{AES_256_GCM, Aad, RandomizedNonceKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use veda_handoff::HmacKey;

use super::{Error, Result};

pub(super) struct Cipher {
    key: RandomizedNonceKey,
    /// Names content without revealing it.
    pub(super) names: HmacKey,
}

impl Cipher {
    pub(super) fn new(secret: &HmacKey) -> Result<Self> {
        let key = RandomizedNonceKey::new(&AES_256_GCM, &secret.derive("store").tag(b"encryption"))
            .map_err(Error::new)?;
        Ok(Self { key, names: secret.derive("store names") })
    }

    /// It opens only for the same `purpose`.
    pub(super) fn seal(&self, purpose: &str, plain: &[u8]) -> Result<String> {
        let mut sealed = zstd::bulk::compress(plain, 1)?;
        let nonce = self.key.seal_in_place_append_tag(Aad::from(purpose), &mut sealed).map_err(Error::new)?;
        Ok(format!("{VERSION}{}", BASE64_STANDARD.encode([&nonce.as_ref()[..], &sealed].concat())))
    }

    pub(super) fn open(&self, purpose: &str, text: &str) -> Result<Vec<u8>> {
        let opened = || {
            let mut bytes = BASE64_STANDARD.decode(text.strip_prefix(VERSION)?).ok()?;
            let (nonce, sealed) = bytes.split_first_chunk_mut::<12>()?;
            zstd::decode_all(&*self.key.open_in_place((&*nonce).into(), Aad::from(purpose), sealed).ok()?)
                .ok()
        };
        opened().ok_or_else(|| {
            Error::new("something in it was altered, or encrypted under another VEDA_HMAC_KEY")
        })
    }
}

const VERSION: &str = "1:";
