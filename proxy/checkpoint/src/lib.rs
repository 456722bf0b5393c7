//! Snapshots of files and folders, kept by content, and the way back to them.

mod change;
mod digest;
mod restore;
mod snapshot;
mod vault;
mod walk;

use std::io;
use std::path::{Path, PathBuf};

pub use change::{Change, changes};
pub use digest::Digest;
pub use snapshot::{Depth, Node, Snapshot};
pub use vault::{Quota, Vault};

/// The version of the snapshot format, stated in each stored snapshot.
pub const FORMAT: u32 = 1;

/// The most that one snapshot holds.
pub const MAX_ENTRIES: usize = 1_000_000;
pub const MAX_BYTES: u64 = 64 << 30;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{0} is a device, socket or pipe, which cannot be saved")]
    Special(PathBuf),
    #[error("{0} holds more than 1,000,000 entries or 64 GiB")]
    TooLarge(PathBuf),
    #[error("checkpoints have reached their quota of {} MiB; raise `quota` or lower `keep` under [checkpoints]", .0 >> 20)]
    OverQuota(u64),
    #[error("saving it would leave less than {} MiB of the disk free (`min_free` under [checkpoints])", .0 >> 20)]
    DiskLow(u64),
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
