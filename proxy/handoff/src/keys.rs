//! The two seals, and the keys that make and check them.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePublicKey, EncodePublicKey};
use ed25519_dalek::{Signature, VerifyingKey};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::Seals;

/// Holds both secret keys.
pub struct Sealer {
    // aws-lc signs twice as fast as ed25519-dalek, and Ed25519 signatures are deterministic.
    signing: Ed25519KeyPair,
    public: PublicKey,
    hmac: HmacKey,
}

impl Sealer {
    pub fn new(seed: &[u8; 32], hmac: HmacKey) -> Result<Self, KeyError> {
        let signing = Ed25519KeyPair::from_seed_unchecked(seed).map_err(|_| KeyError)?;
        Ok(Self { public: PublicKey::from_bytes(signing.public_key().as_ref())?, signing, hmac })
    }

    /// Seals the canonical form of an envelope that has no `signature` and no `hmac`.
    pub fn seal(&self, canonical: &[u8]) -> Seals {
        Seals {
            signature: BASE64_STANDARD.encode(self.signing.sign(canonical)),
            hmac: const_hex::encode(self.hmac.tag(canonical)),
        }
    }

    pub fn sign(&self, bytes: &[u8]) -> Vec<u8> {
        self.signing.sign(bytes).as_ref().into()
    }

    pub fn public_key(&self) -> &PublicKey {
        &self.public
    }

    pub fn hmac_key(&self) -> &HmacKey {
        &self.hmac
    }
}

/// An HMAC-SHA256 key.
#[derive(Clone)]
pub struct HmacKey(Hmac<Sha256>);

impl HmacKey {
    #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("any length"))
    }

    /// A key for one `purpose`, so that a digest of an agent's bytes is never also a valid seal.
    pub fn derive(&self, purpose: &str) -> Self {
        Self::new(&self.tag(purpose.as_bytes()))
    }

    /// Names the key without revealing it.
    pub fn id(&self) -> String {
        const_hex::encode(self.tag(b"veda key id")).chars().take(16).collect()
    }

    pub fn tag(&self, bytes: &[u8]) -> [u8; 32] {
        self.stream().chain_update(bytes).finalize().into_bytes().into()
    }

    /// A tag over bytes that arrive in pieces.
    pub fn stream(&self) -> Hmac<Sha256> {
        self.0.clone()
    }

    /// Compares in constant time. Only lower-case hex is a tag.
    pub fn verifies(&self, pieces: &[&[u8]], hex_tag: &[u8]) -> bool {
        let mac = pieces.iter().fold(self.stream(), Mac::chain_update);
        hex_tag.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
            && const_hex::decode_to_array::<_, 32>(hex_tag).is_ok_and(|tag| mac.verify_slice(&tag).is_ok())
    }
}

/// An Ed25519 public key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(VerifyingKey);

impl PublicKey {
    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        VerifyingKey::from_public_key_pem(pem.trim_start_matches('\u{feff}').trim())
            .map(Self)
            .map_err(|_| KeyError)
    }

    pub fn to_pem(&self) -> Result<String, KeyError> {
        self.0.to_public_key_pem(LineEnding::LF).map_err(|_| KeyError)
    }

    pub fn verifies(&self, bytes: &[u8], base64_signature: &str) -> bool {
        BASE64_STANDARD.decode(base64_signature).is_ok_and(|signature| self.verifies_raw(bytes, &signature))
    }

    pub fn verifies_raw(&self, bytes: &[u8], signature: &[u8]) -> bool {
        Signature::from_slice(signature)
            .is_ok_and(|signature| self.0.verify_strict(bytes, &signature).is_ok())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        VerifyingKey::try_from(bytes).map(Self).map_err(|_| KeyError)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("not an Ed25519 key (a public key starts with `-----BEGIN PUBLIC KEY-----`)")]
pub struct KeyError;
