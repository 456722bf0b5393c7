//! Key material: the local certificate authority, the roots that are trusted, and signing keys.
//! This crate makes and reads it; where it is kept is the caller's business.

mod authority;
mod signing;
mod trust;

pub use authority::{Authority, AuthorityPem};
pub use signing::{generate_secret, generate_signing_key, signing_seed};
pub use trust::{Trust, certificates_in};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("it holds no PEM certificate")]
    NoCertificate,
    #[error("it holds no PEM private key")]
    NoKey,
    #[error("it is not an Ed25519 private key in PKCS #8 PEM form")]
    SigningKey,
    #[error("the system gave no random bytes")]
    Random,
}

/// For a server with a certificate chain and a key of its own, both in PEM.
pub fn server_config(chain: &[u8], key: &[u8]) -> Result<std::sync::Arc<rustls::ServerConfig>, Error> {
    let key = rustls::pki_types::pem::PemObject::from_pem_slice(key).map_err(|_| Error::NoKey)?;
    let builder =
        rustls::ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_single_cert(certificates_in(chain)?, key)?.into())
}

fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
