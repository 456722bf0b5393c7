//! What is at a path, and under it, at one moment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use rustix::fs::OFlags;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Digest, Error, FORMAT, MAX_BYTES, MAX_ENTRIES, at};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub(crate) format: u32,
    root: RawPath,
    depth: Depth,
    /// By absolute path, so a folder sorts just before what it holds. Empty if nothing is at the root.
    nodes: BTreeMap<RawPath, Node>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Depth {
    /// A folder's own existence and mode, but not what it holds.
    Entry,
    Tree,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Node {
    File { mode: u32, owner: (u32, u32), sha256: Digest, size: u64 },
    Folder { mode: u32, owner: (u32, u32) },
    Link { target: RawPath },
}

/// Consumes a file's content and returns its digest and size.
pub(crate) type Consume<'a> = dyn FnMut(&mut dyn Read) -> io::Result<(Digest, u64)> + 'a;

impl Snapshot {
    /// Looks at `root`, an absolute path without links, and saves nothing.
    pub fn survey(root: &Path, depth: Depth) -> Result<Self, Error> {
        Self::take(root, depth, &mut |content| Digest::copying(content, &mut io::sink()))
    }

    /// Looks again at what this snapshot looked at.
    pub fn again(&self) -> Result<Self, Error> {
        Self::survey(self.root(), self.depth)
    }

    pub fn root(&self) -> &Path {
        &self.root.0
    }

    pub fn depth(&self) -> Depth {
        self.depth
    }

    pub fn get(&self, path: &Path) -> Option<&Node> {
        self.nodes.get(&RawPath(path.to_owned()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.nodes.iter().map(|(path, node)| (path.0.as_path(), node))
    }

    /// What is at and under `path`.
    pub fn under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Node)> {
        let from_here = self.nodes.range(RawPath(path.to_owned())..);
        from_here
            .map(|(inner, node)| (inner.0.as_path(), node))
            .take_while(move |(inner, _)| inner.starts_with(path))
    }

    /// A digest of the names and content at and under `path`, which a move does not change.
    pub fn content_digest(&self, path: &Path) -> Digest {
        let mut listing = Vec::new();
        for (inner, node) in self.under(path) {
            let content = match node {
                Node::File { sha256, .. } => format!("file {sha256}"),
                Node::Folder { .. } => "folder".to_owned(),
                Node::Link { target } => format!("link {}", target.encoded()),
            };
            let name = inner.strip_prefix(path).unwrap_or(inner).as_os_str().as_bytes();
            listing.extend([name, b"\0", content.as_bytes(), b"\0"].concat());
        }
        Digest::of(&listing)
    }

    pub(crate) fn take(root: &Path, depth: Depth, consume: &mut Consume<'_>) -> Result<Self, Error> {
        let mut snapshot =
            Self { format: FORMAT, root: RawPath(root.to_owned()), depth, nodes: BTreeMap::new() };
        let anchor = match Anchor::above(root) {
            Err(Error::Io { cause, .. }) if is_absent(&cause) => return Ok(snapshot),
            anchor => anchor?,
        };
        let mut pending = vec![root.to_owned()];
        let mut bytes = 0;
        while let Some(path) = pending.pop() {
            let name = anchor.relative(&path);
            let metadata = match anchor.dir.symlink_metadata(name) {
                Err(error) if is_absent(&error) => continue,
                metadata => metadata.map_err(at(&path))?,
            };
            bytes += if metadata.is_file() { metadata.len() } else { 0 };
            if bytes > MAX_BYTES || snapshot.nodes.len() + pending.len() >= MAX_ENTRIES {
                return Err(Error::TooLarge(root.to_owned()));
            }
            let (mode, owner) = (metadata.mode() & 0o7777, (metadata.uid(), metadata.gid()));
            let node = if metadata.is_symlink() {
                Node::Link { target: RawPath(anchor.dir.read_link_contents(name).map_err(at(&path))?) }
            } else if metadata.is_dir() {
                if depth == Depth::Tree {
                    for entry in anchor.dir.read_dir(name).map_err(at(&path))? {
                        pending.push(path.join(entry.map_err(at(&path))?.file_name()));
                    }
                }
                Node::Folder { mode, owner }
            } else if metadata.is_file() {
                let (sha256, size) =
                    anchor.open(name).and_then(|mut file| consume(&mut file)).map_err(at(&path))?;
                Node::File { mode, owner, sha256, size }
            } else {
                return Err(Error::Special(path));
            };
            snapshot.nodes.insert(RawPath(path), node);
        }
        Ok(snapshot)
    }
}

/// The folder that holds a snapshot's root. All I/O goes through it, so a link that appears in the
/// meantime cannot lead anywhere else.
pub(crate) struct Anchor {
    pub(crate) dir: Dir,
    path: PathBuf,
}

impl Anchor {
    pub(crate) fn above(root: &Path) -> Result<Self, Error> {
        let path = root.parent().unwrap_or(root);
        let dir = Dir::open_ambient_dir(path, cap_std::ambient_authority()).map_err(at(path))?;
        if path.canonicalize().map_err(at(path))? != path {
            return Err(Error::Conflict(path.to_owned()));
        }
        Ok(Self { dir, path: path.to_owned() })
    }

    pub(crate) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.path)
            .ok()
            .filter(|rest| !rest.as_os_str().is_empty())
            .unwrap_or(Path::new("."))
    }

    /// Does not block if the file has just become a pipe.
    fn open(&self, name: &Path) -> io::Result<cap_std::fs::File> {
        self.dir.open_with(
            name,
            OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()),
        )
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// A path of any bytes, percent-encoded where it is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RawPath(pub PathBuf);

impl RawPath {
    fn encoded(&self) -> String {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        percent_encode(self.0.as_os_str().as_bytes(), ESCAPED).to_string()
    }
}

impl Serialize for RawPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.encoded())
    }
}

impl<'de> Deserialize<'de> for RawPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let encoded = String::deserialize(deserializer)?;
        Ok(Self(OsString::from_vec(percent_decode_str(&encoded).collect()).into()))
    }
}
