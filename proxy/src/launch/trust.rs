//! The files through which an agent's clients come to trust the proxy. They hold nothing secret.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tempfile::TempDir;
use veda_certs::Trust;

pub(crate) struct TrustFiles {
    folder: PathBuf,
    _temporary: Option<TempDir>,
}

impl TrustFiles {
    /// In a folder that is removed on drop.
    pub(crate) fn write(authority: &Path, roots: &Trust) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("veda-trust-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir();
        let folder = folder.context("cannot make a temporary folder")?;
        let files = Self { folder: folder.path().into(), _temporary: Some(folder) };
        files.fill(&fs::read(authority)?, roots).map(|()| files)
    }

    pub(crate) fn at(folder: PathBuf) -> Self {
        Self { folder, _temporary: None }
    }

    /// `roots` are trusted too: most variables replace a client's roots, and tunnels still need them.
    pub(crate) fn fill(&self, authority: &[u8], roots: &Trust) -> Result<()> {
        let mut roots = roots.clone();
        roots.add_pem(authority)?;
        fs::create_dir_all(self.python_folder())
            .with_context(|| format!("cannot write in {}", self.folder.display()))?;
        fs::write(self.path("ca.pem"), authority)?;
        fs::write(self.path("python/sitecustomize.py"), include_str!("sitecustomize.py"))?;
        fs::write(self.bundle(), roots.bundle())?;
        fs::write(self.wgetrc(), format!("ca_certificate = {}\n", self.bundle()))?;
        Ok(fs::write(self.java_store(), java_store(&roots)?)?)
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
        self.folder.join(name).to_string_lossy().into_owned()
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
