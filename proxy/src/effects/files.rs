//! Runs a recipe's file operations against the disk. Everything here blocks.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use veda_checkpoint::{Depth, Digest, Node, Snapshot, Vault};
use veda_verifiers::{Evidence, Expectation, edits};

use super::paths::NamedFile;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FilePlan {
    pub(crate) saved: Vec<Saved>,
    expect: Vec<Expectation>,
    /// Nobody saw the call end, and the result is not what it asked for: a later hand may be in it.
    #[serde(default)]
    pub(crate) is_doubtful: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    is_edited: bool,
    /// Snapshots, in the vault.
    pub(crate) before: Digest,
    pub(crate) after: Option<Digest>,
}

impl Saved {
    pub(crate) fn new(name: &str, path: &Path, before: Digest) -> Self {
        Self { name: name.to_owned(), path: path.to_owned(), is_edited: false, before, after: None }
    }
}

/// Saves the files, and works out from `args` what each should become.
pub(crate) fn capture(
    vault: &Vault,
    files: &[NamedFile],
    expect: &[Expectation],
    args: Value,
) -> Result<FilePlan> {
    let (mut saved, mut before, mut edited) = (Vec::new(), Map::new(), Map::new());
    for file in files {
        let root = file.root();
        let depth = if file.usage.tree || root != file.path { Depth::Tree } else { Depth::Entry };
        let (snapshot, digest) = vault.capture(root, depth)?;
        if let (Some(pointer), Some(Node::File { sha256, size: ..=MAX_EDITED_BYTES, .. })) =
            (&file.usage.edits, snapshot.get(&file.path))
        {
            let expected = edits::expected(
                &String::from_utf8_lossy(&vault.read(*sha256)?),
                args.pointer(pointer).unwrap_or(&Value::Null),
            );
            edited.insert(file.name.clone(), expected.into());
        }
        let file =
            Saved { is_edited: file.usage.edits.is_some(), ..Saved::new(&file.name, &file.path, digest) };
        before.insert(file.name.clone(), describe(&snapshot, &file.path, false));
        saved.push(file);
    }
    let facts = Value::from_iter([("args", args), ("before", before.into()), ("edited", edited.into())]);
    Ok(FilePlan { saved, expect: Expectation::resolve_all(expect, &facts), is_doubtful: false })
}

impl FilePlan {
    /// Looks at the files again, and notes their new state in the plan.
    pub(crate) fn read_back(&mut self, vault: &Vault) -> Result<Evidence> {
        let (mut after, mut changed) = (Map::new(), false);
        for file in &mut self.saved {
            let before = vault.load(file.before)?;
            let now = before.again()?;
            changed |= now != before;
            file.after = Some(vault.save(&now)?);
            after.insert(file.name.clone(), describe(&now, &file.path, file.is_edited));
        }
        Ok(Evidence::Witnessed { expect: self.expect.clone(), after: after.into(), changed })
    }
}

/// A file's state, as a recipe's expectations see it.
fn describe(snapshot: &Snapshot, path: &Path, with_text: bool) -> Value {
    let tree_sha256 = snapshot.content_digest(path);
    match snapshot.get(path) {
        None => json!({ "kind": "absent", "tree_sha256": tree_sha256 }),
        Some(Node::Folder { .. }) => json!({ "kind": "folder", "tree_sha256": tree_sha256 }),
        Some(Node::Link { .. }) => json!({ "kind": "link", "tree_sha256": tree_sha256 }),
        Some(Node::File { sha256, size, .. }) => {
            let mut state =
                json!({ "kind": "file", "sha256": sha256, "size": size, "tree_sha256": tree_sha256 });
            if let (true, Some(state)) = (with_text && *size <= 2 * MAX_EDITED_BYTES, state.as_object_mut()) {
                let content = fs::read(path).ok().filter(|content| Digest::of(content) == *sha256);
                state.extend(
                    content.map(|content| {
                        ("text".to_owned(), edits::digests(&String::from_utf8_lossy(&content)))
                    }),
                );
            }
            state
        }
    }
}

/// A larger file is still saved and can be undone, but an edit to it is not verified.
const MAX_EDITED_BYTES: u64 = 64 << 20;
