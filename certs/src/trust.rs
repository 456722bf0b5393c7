//! The roots that are trusted: the system's, and any that the operator adds.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::Error;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trust {
    added: Vec<CertificateDer<'static>>,
}

impl Trust {
    pub fn add_pem(&mut self, pem: &[u8]) -> Result<(), Error> {
        self.added.extend(certificates_in(pem)?);
        Ok(())
    }

    /// Verifies servers against every root, and offers `protocols` by ALPN.
    pub fn client_config(&self, protocols: &[&str]) -> Result<Arc<ClientConfig>, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.roots().cloned());
        let mut config = ClientConfig::builder_with_provider(crate::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        Ok(Arc::new(config))
    }

    /// Every root as PEM, for clients whose variable replaces their roots and does not add to them.
    pub fn bundle(&self) -> String {
        let mut pem = String::new();
        for root in self.roots() {
            pem.push_str("-----BEGIN CERTIFICATE-----\n");
            for line in root.chunks(48) {
                BASE64_STANDARD.encode_string(line, &mut pem);
                pem.push('\n');
            }
            pem.push_str("-----END CERTIFICATE-----\n");
        }
        pem
    }

    /// Every root, in DER.
    pub fn roots(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        static SYSTEM: LazyLock<Vec<CertificateDer<'static>>> =
            LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
        self.added.iter().chain(SYSTEM.iter())
    }
}

pub fn certificates_in(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    certificates.ok().filter(|found| !found.is_empty()).ok_or(Error::NoCertificate)
}
