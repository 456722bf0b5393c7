//! Where a ledger's files are.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Layout {
    home: PathBuf,
}

impl Layout {
    pub fn new(home: &Path) -> Self {
        Self { home: home.to_owned() }
    }

    /// Every stream, oldest first.
    pub fn streams(&self) -> io::Result<Vec<String>> {
        names_in(&self.home.join(STREAMS))
    }

    /// Streams without a closing record: live, or left by a crash. Listing them costs the same
    /// whatever the size of the ledger.
    pub fn open_streams(&self) -> io::Result<Vec<String>> {
        names_in(&self.home.join(MARKERS))
    }

    pub fn spans(&self, stream: &str) -> PathBuf {
        self.home.join(STREAMS).join(stream).join("spans.jsonl")
    }

    pub fn details(&self, stream: &str) -> PathBuf {
        self.home.join(DETAILS).join(format!("{stream}.jsonl"))
    }

    /// Exists until the stream is closed. Its writer holds it under `flock`.
    pub(crate) fn marker(&self, stream: &str) -> PathBuf {
        self.home.join(MARKERS).join(stream)
    }

    /// Makes the names of a new stream's marker and spans survive a crash.
    pub(crate) fn sync_names(&self, stream: &str) -> io::Result<()> {
        let streams = self.home.join(STREAMS);
        [self.home.join(MARKERS), streams.join(stream), streams, self.home.clone()]
            .iter()
            .try_for_each(|folder| File::open(folder)?.sync_all())
    }
}

/// Opens an owner-only file for appending, making it and its folders where they are missing.
pub(crate) fn open_for_append(path: &Path) -> io::Result<File> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

/// Hidden names are a file manager's, not streams.
fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names = entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

const STREAMS: &str = "ledger";
const MARKERS: &str = "open-streams";
const DETAILS: &str = "details";
