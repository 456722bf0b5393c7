//! Saved content, one owner-only file for each SHA-256.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::snapshot::RawPath;
use crate::walk::{Exclusions, Failure, Walk};
use crate::{Depth, Digest, Error, FORMAT, Node, Snapshot, at};

#[derive(Clone, Debug)]
pub struct Vault {
    folder: PathBuf,
    quota: Quota,
}

/// In bytes. Past either, nothing more is saved.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub most: u64,
    /// On the vault's disk.
    pub least_free: u64,
}

impl Quota {
    pub const NONE: Self = Self { most: u64::MAX, least_free: 0 };
}

impl Vault {
    /// The folder is made when something is first saved.
    pub fn new(folder: PathBuf, quota: Quota) -> Self {
        Self { folder, quota }
    }

    pub fn without_quota(self) -> Self {
        Self { quota: Quota::NONE, ..self }
    }

    /// Saves what is at `root`, an absolute path without links. On return the content and the
    /// snapshot itself have been synced and read back.
    pub fn capture(&self, root: &Path, depth: Depth) -> Result<(Snapshot, Digest), Error> {
        self.capture_like(&Snapshot::empty(root, depth, None), None)
    }

    /// The same for a whole workspace, less its ignored folders, its sockets and the like, and
    /// `excluded`. Files that have not changed since its last capture are not read.
    pub fn capture_workspace(&self, root: &Path, excluded: &[PathBuf]) -> Result<(Snapshot, Digest), Error> {
        let mut exclusions = Exclusions::default();
        exclusions.paths =
            excluded.iter().filter(|path| path.starts_with(root)).cloned().map(RawPath).collect();
        let pointer =
            self.folder.join(LATEST).join(Digest::of(root.as_os_str().as_encoded_bytes()).to_string());
        let latest = fs::read(&pointer).ok().and_then(|hex| self.load(Digest::parse(&hex)?).ok());
        let (snapshot, digest) =
            self.capture_like(&Snapshot::empty(root, Depth::Tree, Some(exclusions)), latest.as_ref())?;
        // Only a shortcut for next time.
        let _ = make_folder(&self.folder.join(LATEST))
            .and_then(|()| private_file(&pointer)?.write_all(digest.to_string().as_bytes()));
        Ok((snapshot, digest))
    }

    /// Saves what is now where `earlier`, which this vault captured, was taken.
    pub fn capture_again(&self, earlier: &Snapshot) -> Result<(Snapshot, Digest), Error> {
        self.capture_like(earlier, Some(earlier))
    }

    fn capture_like(&self, model: &Snapshot, saved: Option<&Snapshot>) -> Result<(Snapshot, Digest), Error> {
        let mut batch = self.batch()?;
        let snapshot = Walk::like(model, saved, &mut |file| batch.add_file(file)).run()?;
        let digest = batch.add_bytes(&manifest(&snapshot)?)?;
        batch.finish().map(|()| (snapshot, digest))
    }

    /// Saves a snapshot without the content that it names. The write has happened by now, so no quota applies.
    pub fn save(&self, snapshot: &Snapshot) -> Result<Digest, Error> {
        self.clone().without_quota().put(&manifest(snapshot)?)
    }

    pub fn put(&self, bytes: &[u8]) -> Result<Digest, Error> {
        let mut batch = self.batch()?;
        let digest = batch.add_bytes(bytes)?;
        batch.finish().map(|()| digest)
    }

    pub fn load(&self, digest: Digest) -> Result<Snapshot, Error> {
        let snapshot: Snapshot =
            serde_json::from_slice(&self.read(digest)?).map_err(|_| Error::Damaged(digest))?;
        if snapshot.format > FORMAT { Err(Error::LaterFormat(snapshot.format)) } else { Ok(snapshot) }
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        let content = fs::read(self.path(digest)).map_err(at(&self.path(digest)))?;
        if Digest::of(&content) == digest { Ok(content) } else { Err(Error::Damaged(digest)) }
    }

    /// Removes all but `blobs`, `snapshots` with their content, and what each workspace was last
    /// saved as within `keep`. What is newer than `grace` (or than `keep`) may be about to be named, and stays.
    pub fn sweep(
        &self,
        mut snapshots: HashSet<Digest>,
        mut blobs: HashSet<Digest>,
        keep: Duration,
        grace: Duration,
    ) -> Result<(), Error> {
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_older = |entry: &fs::DirEntry, age| {
            entry
                .metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|since| since > age))
        };
        let mut usage = Usage::lock(self, true).map_err(at(&self.folder))?;
        for pointer in entries(&self.folder.join(LATEST)) {
            match fs::read(pointer.path())
                .ok()
                .and_then(|hex| Digest::parse(&hex))
                .filter(|digest| !is_older(&pointer, keep) && self.load(*digest).is_ok())
            {
                Some(digest) => drop(snapshots.insert(digest)),
                None => fs::remove_file(pointer.path()).map_err(at(&pointer.path()))?,
            }
        }
        for digest in snapshots {
            blobs.insert(digest);
            blobs.extend(self.load(digest)?.iter().filter_map(|(_, node)| {
                if let Node::File { sha256, .. } = node { Some(*sha256) } else { None }
            }));
        }
        let mut kept = 0;
        for entry in entries(&self.folder)
            .filter(|shard| shard.file_name().len() == 2 || shard.file_name() == DRAFTS)
            .flat_map(|shard| entries(&shard.path()))
        {
            let is_named = Digest::parse(entry.file_name().as_encoded_bytes())
                .is_some_and(|digest| blobs.contains(&digest));
            if is_named || !is_older(&entry, keep.min(grace)) || fs::remove_file(entry.path()).is_err() {
                kept += entry.metadata().map_or(0, |found| found.len());
            }
        }
        usage.set(kept).map_err(at(&self.folder))
    }

    /// Fails, having written it all, if the content is not what was saved.
    pub(crate) fn copy(&self, digest: Digest, out: &mut dyn Write) -> Result<(), Error> {
        let path = self.path(digest);
        let (found, _) =
            File::open(&path).and_then(|mut file| Digest::copying(&mut file, out)).map_err(at(&path))?;
        if found == digest { Ok(()) } else { Err(Error::Damaged(digest)) }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(format!("{digest:.2}/{digest}"))
    }

    fn batch(&self) -> Result<Batch<'_>, Error> {
        let begin = || {
            make_folder(&self.folder.join(DRAFTS))?;
            let disk = rustix::fs::statvfs(&self.folder)?;
            let sweeping = File::open(&self.folder)?;
            sweeping.lock_shared()?;
            let used = Usage::lock(self, false)?.get();
            Ok(Batch {
                vault: self,
                added: Vec::new(),
                reused: Vec::new(),
                bytes: 0,
                used,
                free: disk.f_bavail.saturating_mul(disk.f_frsize),
                _sweeping: sweeping,
            })
        };
        begin().map_err(at(&self.folder))
    }
}

/// Additions that are synced and read back together, at the end. One that a crash damaged is found
/// and replaced when the same content is next saved.
struct Batch<'a> {
    vault: &'a Vault,
    added: Vec<Digest>,
    /// Whoever left these may have failed before syncing them.
    reused: Vec<Digest>,
    bytes: u64,
    used: u64,
    free: u64,
    /// No sweep runs meanwhile.
    _sweeping: File,
}

impl Batch<'_> {
    fn add_file(&mut self, file: &mut File) -> Result<(Digest, u64), Failure> {
        let (digest, size) = Digest::copying(file, &mut io::sink())?;
        if self.has(digest) {
            return Ok((digest, size));
        }
        self.make_room(size).map_err(Failure::Vault)?;
        file.rewind()?;
        // The file may be changing, so the copy is named by what it turns out to hold.
        let copied = self.draft().and_then(|mut draft| {
            let found = if reflink(&draft, file) {
                Digest::copying(&mut draft, &mut io::sink())
            } else {
                Digest::copying(file, &mut draft)
            }?;
            self.keep(draft, found.0).map(|()| found)
        });
        copied.map_err(at(&self.vault.folder)).map_err(Failure::Vault)
    }

    fn add_bytes(&mut self, bytes: &[u8]) -> Result<Digest, Error> {
        let digest = Digest::of(bytes);
        if !self.has(digest) {
            self.make_room(bytes.len() as u64)?;
            self.draft()
                .and_then(|mut draft| draft.write_all(bytes).and_then(|()| self.keep(draft, digest)))
                .map_err(at(&self.vault.folder))?;
        }
        Ok(digest)
    }

    /// A copy that is there already is checked, and made young again so that no sweep takes it.
    fn has(&mut self, digest: Digest) -> bool {
        let is_sound = |mut file: File| {
            Digest::copying(&mut file, &mut io::sink()).is_ok_and(|(found, _)| found == digest)
                && file.set_modified(SystemTime::now()).is_ok()
        };
        let is_there = File::open(self.vault.path(digest)).is_ok_and(is_sound);
        self.reused.extend(is_there.then_some(digest));
        is_there
    }

    fn make_room(&mut self, size: u64) -> Result<(), Error> {
        let (total, Quota { most, least_free }) = (self.bytes + size, self.vault.quota);
        if self.used.saturating_add(total) > most {
            return Err(Error::OverQuota(most));
        }
        if self.free.saturating_sub(total) < least_free {
            return Err(Error::DiskLow(least_free));
        }
        self.bytes = total;
        Ok(())
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.vault.folder.join(DRAFTS))
    }

    fn keep(&mut self, draft: NamedTempFile, digest: Digest) -> io::Result<()> {
        let path = self.vault.path(digest);
        make_folder(path.parent().unwrap_or(&self.vault.folder))?;
        draft.persist(&path)?;
        self.added.push(digest);
        Ok(())
    }

    fn finish(self) -> Result<(), Error> {
        let blobs: Vec<_> =
            self.added.iter().chain(&self.reused).map(|digest| self.vault.path(*digest)).collect();
        if blobs.len() < 64 || !sync_whole_disk(&self.vault.folder) {
            // Each blob, then its shard, the vault and the folder that holds the vault.
            let paths: BTreeSet<_> = blobs.iter().flat_map(|blob| blob.ancestors().take(4)).collect();
            for path in paths.into_iter().rev() {
                File::open(path).and_then(|file| file.sync_all()).map_err(at(path))?;
            }
        }
        self.added.iter().try_for_each(|digest| self.vault.copy(*digest, &mut io::sink()))
    }
}

impl Drop for Batch<'_> {
    /// Also after a failure: what was copied by then takes up room until it is swept.
    fn drop(&mut self) {
        if let (1.., Ok(mut usage)) = (self.bytes, Usage::lock(self.vault, false)) {
            let used = usage.get();
            let _ = usage.set(used + self.bytes);
        }
    }
}

/// How many bytes the vault holds, kept in a file so that nobody has to count. Each sweep sets it right.
struct Usage {
    file: File,
    _vault: Option<File>,
}

impl Usage {
    fn lock(vault: &Vault, with_whole_vault: bool) -> io::Result<Self> {
        let whole = with_whole_vault
            .then(|| File::open(&vault.folder).and_then(|folder| folder.lock().map(|()| folder)))
            .transpose()?;
        let file = private_file(&vault.folder.join("usage"))?;
        file.lock().map(|()| Self { file, _vault: whole })
    }

    fn get(&mut self) -> u64 {
        let mut text = String::new();
        self.file.read_to_string(&mut text).ok().and_then(|_| text.trim().parse().ok()).unwrap_or_default()
    }

    fn set(&mut self, bytes: u64) -> io::Result<()> {
        self.file.rewind()?;
        self.file.write_all(format!("{bytes:20}").as_bytes())
    }
}

fn manifest(snapshot: &Snapshot) -> Result<Vec<u8>, Error> {
    serde_json::to_vec(snapshot).map_err(|error| at(snapshot.root())(error.into()))
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn private_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Shares the file's blocks, where its file system can.
fn reflink(draft: &NamedTempFile, file: &File) -> bool {
    cfg_select! {
        target_os = "linux" => { rustix::fs::ioctl_ficlone(draft.as_file(), file).is_ok() }
        _ => { (draft, file, false).2 }
    }
}

/// One call in place of thousands.
pub(crate) fn sync_whole_disk(folder: &Path) -> bool {
    cfg_select! {
        target_os = "linux" => { File::open(folder).is_ok_and(|folder| rustix::fs::syncfs(folder).is_ok()) }
        _ => { (folder, false).1 }
    }
}

const LATEST: &str = "latest";
const DRAFTS: &str = "drafts";
