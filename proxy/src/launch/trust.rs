//! The files through which an agent's clients come to trust the proxy. They hold nothing secret.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tempfile::TempDir;
use veda_certs::Trust;

/// Removed on drop.
pub(crate) struct TrustFiles(TempDir);

impl TrustFiles {
    /// `roots` are trusted too: most variables replace a client's roots, and tunnels still need them.
    pub(crate) fn write(authority: &Path, roots: &Trust) -> Result<Self> {
        let (authority, mut roots) = (fs::read(authority)?, roots.clone());
        roots.add_pem(&authority)?;
        let folder = tempfile::Builder::new()
            .prefix("veda-trust-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir();
        let files = Self(folder.context("cannot make a temporary folder")?);
        fs::create_dir(files.python_folder())?;
        fs::write(files.path("ca.pem"), authority)?;
        fs::write(files.path("python/sitecustomize.py"), include_str!("sitecustomize.py"))?;
        fs::write(files.bundle(), roots.bundle())?;
        fs::write(files.wgetrc(), format!("ca_certificate = {}\n", files.bundle()))?;
        fs::write(files.java_store(), java_store(&roots)?)?;
        Ok(files)
    }

    pub(super) fn bundle(&self) -> String {
        self.path("bundle.pem")
    }

    pub(super) fn java_store(&self) -> String {
        self.path("bundle.jks")
    }

    pub(super) fn wgetrc(&self) -> String {
        self.path("wgetrc")
    }

    pub(super) fn python_folder(&self) -> String {
        self.path("python")
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_string_lossy().into_owned()
    }
}

/// A JKS key store of trusted certificates, which every Java from 8 on reads.
fn java_store(roots: &Trust) -> Result<Vec<u8>> {
    let text = |text: &str| anyhow::Ok([&u16::try_from(text.len())?.to_be_bytes(), text.as_bytes()].concat());
    let mut store = [0xFEED_FEED, 2, u32::try_from(roots.roots().count())?].map(u32::to_be_bytes).concat();
    for (number, root) in roots.roots().enumerate() {
        let (kind, created, length) =
            (2u32.to_be_bytes(), 0u64.to_be_bytes(), u32::try_from(root.len())?.to_be_bytes());
        store.extend(
            [&kind[..], &text(&format!("root-{number}"))?, &created, &text("X.509")?, &length, root].concat(),
        );
    }
    let password: Vec<u8> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    Ok([&store, checksum.as_ref()].concat())
}

/// It guards only the store's checksum.
pub(super) const JAVA_PASSWORD: &str = "changeit";
