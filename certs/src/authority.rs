//! The local certificate authority, and the leaves that it signs for intercepted hosts.

use std::sync::Arc;

use dashmap::DashMap;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use time::{Duration, OffsetDateTime};

use crate::Error;
use crate::signing::random;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// One key for every leaf. It never leaves memory.
    leaf_key: KeyPair,
    leaves: DashMap<String, Leaf>,
}

struct Leaf {
    config: Arc<ServerConfig>,
    renew_at: OffsetDateTime,
}

/// An authority as it is stored.
pub struct AuthorityPem {
    pub key: String,
    pub certificate: String,
}

impl Authority {
    pub fn generate() -> Result<AuthorityPem, Error> {
        let key = KeyPair::generate()?;
        let mut params = authority_params(&key);
        set_validity(&mut params, Duration::days(3650))?;
        Ok(AuthorityPem { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn from_key(pem: &str) -> Result<Self, Error> {
        let key = KeyPair::from_pem(pem)?;
        let issuer = Issuer::new(authority_params(&key), key);
        Ok(Self { issuer, leaf_key: KeyPair::generate()?, leaves: DashMap::new() })
    }

    /// What to answer a TLS handshake for `host` with: a name, or an address without brackets.
    pub fn server_config(&self, host: &str) -> Result<Arc<ServerConfig>, Error> {
        let now = OffsetDateTime::now_utc();
        if let Some(leaf) = self.leaves.get(host).filter(|leaf| leaf.renew_at > now) {
            return Ok(Arc::clone(&leaf.config));
        }
        let config = Arc::new(self.issue(host)?);
        if self.leaves.len() >= MAX_LEAVES {
            self.leaves.clear();
        }
        self.leaves
            .insert(host.to_owned(), Leaf { config: Arc::clone(&config), renew_at: now + LEAF_LIFE / 2 });
        Ok(config)
    }

    /// Strict verifiers, such as Python 3.13's, need the key identifiers and usages set here.
    fn issue(&self, host: &str) -> Result<ServerConfig, Error> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name = common_name(format!("{host:.64}"));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        set_validity(&mut params, LEAF_LIFE)?;
        let certificate = params.signed_by(&self.leaf_key, &self.issuer)?;
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(crate::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(config)
    }
}

/// The name comes from the key, so two homes' authorities can be trusted side by side, and the
/// issuer can be rebuilt from the key alone. Stored certificates depend on it staying as it is.
fn authority_params(key: &KeyPair) -> CertificateParams {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.der_bytes());
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(format!("veda local CA {:.12}", const_hex::encode(digest)));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn common_name(name: String) -> DistinguishedName {
    let mut distinguished = DistinguishedName::new();
    distinguished.push(DnType::CommonName, name);
    distinguished
}

fn set_validity(params: &mut CertificateParams, life: Duration) -> Result<(), Error> {
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - Duration::days(1), now + life);
    params.serial_number = Some(SerialNumber::from(random()?.into_iter().take(16).collect::<Vec<_>>()));
    Ok(())
}

const LEAF_LIFE: Duration = Duration::days(30);
const MAX_LEAVES: usize = 1024;
