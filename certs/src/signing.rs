//! The keys that seal envelopes.

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey, KeypairBytes};

use crate::Error;

/// A new Ed25519 private key, as the PKCS #8 PEM that OpenSSL also reads.
pub fn generate_signing_key() -> Result<String, Error> {
    let key = KeypairBytes { secret_key: random()?, public_key: None };
    Ok(key.to_pkcs8_pem(LineEnding::LF).map_err(|_| Error::SigningKey)?.to_string())
}

pub fn signing_seed(pem: &str) -> Result<[u8; 32], Error> {
    SigningKey::from_pkcs8_pem(pem.trim()).map(|key| key.to_bytes()).map_err(|_| Error::SigningKey)
}

/// 256 random bits, in hex.
pub fn generate_secret() -> Result<String, Error> {
    random().map(const_hex::encode)
}

pub(crate) fn random() -> Result<[u8; 32], Error> {
    let mut bytes = [0; 32];
    // Asked of the kernel: aws-lc's generator takes tens of milliseconds to seed itself.
    getrandom::fill(&mut bytes).map_err(|_| Error::Random)?;
    Ok(bytes)
}
