//! Saved content, one owner-only file for each SHA-256.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::{Depth, Error, FORMAT, Snapshot, at};

#[derive(Clone, Debug)]
pub struct Vault {
    folder: PathBuf,
}

impl Vault {
    /// The folder is made when something is first saved.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// Saves what is at `root`, an absolute path without links. On return the content and the
    /// snapshot itself have been synced and read back.
    pub fn capture(&self, root: &Path, depth: Depth) -> Result<(Snapshot, Digest), Error> {
        let mut batch = self.batch()?;
        let snapshot = Snapshot::take(root, depth, &mut |content| batch.add(content))?;
        let digest = batch.finish(&snapshot)?;
        Ok((snapshot, digest))
    }

    /// Saves a snapshot without the content that it names.
    pub fn save(&self, snapshot: &Snapshot) -> Result<Digest, Error> {
        self.batch()?.finish(snapshot)
    }

    pub fn load(&self, digest: Digest) -> Result<Snapshot, Error> {
        let snapshot: Snapshot =
            serde_json::from_slice(&self.read(digest)?).map_err(|_| Error::Damaged(digest))?;
        if snapshot.format > FORMAT { Err(Error::LaterFormat(snapshot.format)) } else { Ok(snapshot) }
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        let mut content = Vec::new();
        self.copy(digest, &mut content).map(|()| content)
    }

    /// Fails, having written it all, if the content is not what was saved.
    pub(crate) fn copy(&self, digest: Digest, out: &mut dyn Write) -> Result<(), Error> {
        let path = self.path(digest);
        let (found, _) =
            File::open(&path).and_then(|mut file| Digest::copying(&mut file, out)).map_err(at(&path))?;
        if found == digest { Ok(()) } else { Err(Error::Damaged(digest)) }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        let [first, ..] = digest.0;
        self.folder.join(format!("{first:02x}")).join(digest.to_string())
    }

    fn batch(&self) -> Result<Batch<'_>, Error> {
        make_folder(&self.folder).map_err(at(&self.folder))?;
        Ok(Batch { vault: self, folders: BTreeSet::new() })
    }
}

/// Additions whose folders are synced once, at the end.
struct Batch<'a> {
    vault: &'a Vault,
    folders: BTreeSet<PathBuf>,
}

impl Batch<'_> {
    fn add(&mut self, content: &mut dyn Read) -> io::Result<(Digest, u64)> {
        let mut copy = NamedTempFile::new_in(&self.vault.folder)?;
        let (digest, size) = Digest::copying(content, &mut copy)?;
        if self.vault.copy(digest, &mut io::sink()).is_ok() {
            return Ok((digest, size));
        }
        copy.as_file().sync_data()?;
        copy.rewind()?;
        if Digest::copying(&mut copy, &mut io::sink())?.0 != digest {
            return Err(io::Error::other("its copy did not read back the same"));
        }
        let path = self.vault.path(digest);
        let folder = path.parent().unwrap_or(&self.vault.folder);
        if !folder.exists() {
            make_folder(folder)?;
            self.folders.extend(folder.ancestors().skip(1).take(2).map(Path::to_owned));
        }
        copy.persist(&path)?;
        self.folders.insert(folder.to_owned());
        Ok((digest, size))
    }

    fn finish(mut self, snapshot: &Snapshot) -> Result<Digest, Error> {
        let manifest = serde_json::to_vec(snapshot).map_err(io::Error::from);
        let (digest, _) =
            manifest.and_then(|bytes| self.add(&mut bytes.as_slice())).map_err(at(&self.vault.folder))?;
        for folder in &self.folders {
            File::open(folder).and_then(|handle| handle.sync_all()).map_err(at(folder))?;
        }
        Ok(digest)
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// A SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "const_hex::serde::no_prefix")] [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Copies `content` to `out`, and returns its digest and size.
    pub(crate) fn copying(content: &mut dyn Read, out: &mut dyn Write) -> io::Result<(Self, u64)> {
        let mut tee = Tee { hasher: Sha256::new(), out };
        let size = io::copy(&mut io::BufReader::with_capacity(1 << 16, content), &mut tee)?;
        Ok((Self(tee.hasher.finalize().into()), size))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&const_hex::encode(self.0))
    }
}

struct Tee<'a> {
    hasher: Sha256,
    out: &'a mut dyn Write,
}

impl Write for Tee<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
