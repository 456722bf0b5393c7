//! Snapshots of files and folders, kept by content, and the way back to them.

mod change;
mod restore;
mod snapshot;
mod vault;

use std::io;
use std::path::{Path, PathBuf};

pub use change::{Change, changes};
pub use snapshot::{Depth, Node, Snapshot};
pub use vault::{Digest, Vault};

/// The version of the snapshot format, stated in each stored snapshot.
pub const FORMAT: u32 = 1;

/// The most that one snapshot holds.
pub const MAX_ENTRIES: usize = 1_000_000;
pub const MAX_BYTES: u64 = 8 << 30;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0} is a device, socket or pipe, which cannot be saved")]
    Special(PathBuf),
    #[error("{0} holds more than 1,000,000 entries or 8 GiB")]
    TooLarge(PathBuf),
    #[error("{0} has been changed since")]
    Conflict(PathBuf),
    #[error("the saved copy {0} is damaged")]
    Damaged(Digest),
    #[error("a later release wrote this checkpoint, in format {0}")]
    LaterFormat(u32),
}

/// Names the path in an I/O error.
fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause }
}
