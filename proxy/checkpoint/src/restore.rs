//! Taking changes back, without touching anything that changed since.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use cap_std::fs::{DirBuilder, DirBuilderExt, OpenOptions, OpenOptionsExt};

use crate::snapshot::RawPath;
use crate::vault::sync_whole_disk;
use crate::walk::Anchor;
use crate::{Change, Digest, Error, Node, Snapshot, Vault, at, changes};

impl Snapshot {
    /// Checks that what turned `before` into `after` can be taken back from this state. A path that
    /// is already as it was before is fine, so a restore that was cut short can be run again.
    pub fn permits_undo(&self, before: &Snapshot, after: &Snapshot) -> Result<(), Error> {
        for Change { path, before: old, after: new } in changes(before, after) {
            let now = self.get(path);
            if !is_alike(now, new)
                && !is_alike(now, old)
                && !is_half_restored(now, old, new)
                && !is_cache(path)
            {
                return Err(Error::Conflict(path.to_owned()));
            }
            // What the run left in a folder that it closed is not known, so nothing tells it from later work.
            if new == Some(&Node::LeftOut)
                && is_folder(old)
                && is_folder(now)
                && !self.under(path).skip(1).eq(before.under(path).skip(1))
            {
                return Err(Error::Conflict(path.to_owned()));
            }
            // A folder that is to go must hold nothing that someone else put there.
            if is_folder(now)
                && !is_folder(old)
                && let Some((stranger, _)) =
                    self.under(path).find(|(inner, _)| after.get(inner).is_none() && !is_draft(inner))
            {
                return Err(Error::Conflict(stranger.to_owned()));
            }
        }
        Ok(())
    }

    /// This snapshot, taken after a call, with what has since become of the paths that the call
    /// changed. Undoing to that overwrites those later changes, and leaves all others alone.
    pub fn overtaken_by(&self, now: &Snapshot, before: &Snapshot) -> Snapshot {
        let mut overtaken = self.clone();
        for change in changes(before, self) {
            overtaken.nodes.remove(change.path);
            let whole =
                if is_folder(change.before) && change.after != Some(&Node::LeftOut) { 1 } else { usize::MAX };
            overtaken.nodes.extend(
                now.under(change.path)
                    .take(whole)
                    .map(|(path, node)| (RawPath(path.to_owned()), node.clone())),
            );
        }
        overtaken
    }

    /// The first path that undoing `before` to `after` should have restored, and that differs here.
    pub fn unrestored<'a>(&self, before: &'a Snapshot, after: &'a Snapshot) -> Option<&'a Path> {
        let mut changes = changes(before, after).into_iter();
        changes.find(|change| !is_alike(self.get(change.path), change.before)).map(|change| change.path)
    }
}

impl Vault {
    /// Takes back what turned `before` into `after`, given `now`, a fresh snapshot. Each file is
    /// replaced in one step, and everything is synced on return.
    pub fn restore(&self, before: &Snapshot, after: &Snapshot, now: &Snapshot) -> Result<(), Error> {
        now.permits_undo(before, after)?;
        if let Some((after, now)) = reopen(before, after, now)? {
            return self.restore(before, &after, &now);
        }
        let mut steps = changes(before, after);
        steps.retain(|step| now.get(step.path) != step.before);
        if steps.is_empty() {
            return Ok(());
        }
        // Nothing is removed until all that must come back is known to be there.
        for step in &steps {
            if let Some(Node::File { sha256, .. }) = step.before {
                self.copy(*sha256, &mut io::sink())?;
            }
        }
        let anchor = Anchor::above(before.root())?;
        for (path, _) in now.iter().filter(|(path, _)| is_draft(path) && before.get(path).is_none()) {
            anchor.dir.remove_file(anchor.relative(path)).map_err(at(path))?;
        }
        // A read-only folder is opened for the time being. The modes that count go on at the end.
        let mut closed = Vec::new();
        for folder in steps.iter().filter_map(|step| step.path.parent()).collect::<BTreeSet<_>>() {
            if let Some(Node::Folder { mode, .. }) = now
                .get(folder)
                .filter(|node| matches!(node, Node::Folder { mode, .. } if mode & 0o700 != 0o700))
            {
                anchor
                    .dir
                    .set_permissions(
                        anchor.relative(folder),
                        cap_std::fs::PermissionsExt::from_mode(mode | 0o700),
                    )
                    .map_err(at(folder))?;
                closed.extend(before.get(folder).map(|wanted| Change {
                    path: folder,
                    before: Some(wanted),
                    after: None,
                }));
            }
        }
        for Change { path, before: wanted, .. } in steps.iter().rev() {
            let name = anchor.relative(path);
            match (now.get(path), wanted) {
                (Some(Node::Folder { .. }), Some(Node::Folder { .. })) | (None, _) => Ok(()),
                (Some(Node::Folder { .. }), _) => anchor.dir.remove_dir(name),
                (Some(_), None | Some(Node::Folder { .. })) => anchor.dir.remove_file(name),
                (Some(_), Some(_)) => Ok(()),
            }
            .map_err(at(path))?;
        }
        let mut drafts = Vec::new();
        for step in &steps {
            match step.before {
                Some(Node::Folder { .. }) if is_folder(now.get(step.path)) => {}
                Some(node) => {
                    drafts.extend(self.draft(&anchor, step.path, node)?.map(|draft| (step.path, draft)))
                }
                None => {}
            }
        }
        // No name leads to a copy before its content is on the disk.
        sync(
            &anchor,
            before.root(),
            drafts
                .iter()
                .filter(|(_, draft)| draft.is_file)
                .map(|(path, draft)| (*path, draft.name.as_path()))
                .collect(),
        )?;
        for (path, draft) in &drafts {
            anchor.dir.rename(&draft.name, &anchor.dir, anchor.relative(path)).map_err(at(path))?;
        }
        // Modes go on last, so that a read-only folder can be filled first.
        for step in steps.iter().rev().chain(&closed) {
            if let Some(Node::Folder { mode, owner }) = step.before {
                let folder = anchor.dir.open(anchor.relative(step.path));
                folder.and_then(|folder| finish(folder.into_std(), *mode, *owner)).map_err(at(step.path))?;
            }
        }
        let folders: BTreeSet<_> = steps.iter().flat_map(|step| step.path.ancestors().take(2)).collect();
        let is_folder = |path: &&Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
        sync(
            &anchor,
            before.root(),
            folders.into_iter().filter(is_folder).map(|path| (path, anchor.relative(path))).collect(),
        )
    }

    /// Makes a folder in its place, and anything else beside it.
    fn draft(&self, anchor: &Anchor, path: &Path, node: &Node) -> Result<Option<Draft>, Error> {
        let name = anchor.relative(path);
        // The same name on every attempt, so that one left by a crash is replaced.
        let draft =
            name.with_file_name(format!("{DRAFT}{}", Digest::of(name.as_os_str().as_encoded_bytes())));
        let _ = anchor.dir.remove_file(&draft);
        match node {
            Node::LeftOut => return Ok(None),
            Node::Folder { .. } => {
                return anchor
                    .dir
                    .create_dir_with(name, DirBuilder::new().mode(0o700))
                    .map(|()| None)
                    .map_err(at(path));
            }
            Node::Link { target } => anchor.dir.symlink_contents(&target.0, &draft).map_err(at(path))?,
            Node::File { mode, owner, sha256, .. } => {
                let created =
                    anchor.dir.open_with(&draft, OpenOptions::new().write(true).create_new(true).mode(0o600));
                let mut file = created.map_err(at(path))?.into_std();
                self.copy(*sha256, &mut file)?;
                finish(file, *mode, *owner).map_err(at(path))?;
            }
        }
        Ok(Some(Draft { name: draft, is_file: matches!(node, Node::File { .. }) }))
    }
}

struct Draft {
    name: PathBuf,
    is_file: bool,
}

/// Each item is a path, and the name under `anchor` to sync for it. What cannot be opened again, for
/// its mode, is synced with the whole disk.
fn sync(anchor: &Anchor, root: &Path, items: Vec<(&Path, &Path)>) -> Result<(), Error> {
    let each = || {
        items.iter().try_for_each(|(path, name)| {
            anchor.dir.open(name).and_then(|file| file.sync_all()).map_err(at(path))
        })
    };
    match items.len() {
        64.. if sync_whole_disk(root) => Ok(()),
        _ => each().or_else(|error| if sync_whole_disk(root) { Ok(()) } else { Err(error) }),
    }
}

/// Opens the folders that were left unreadable. Gives `after` with what they turn out to hold, and a fresh snapshot.
fn reopen(
    before: &Snapshot,
    after: &Snapshot,
    now: &Snapshot,
) -> Result<Option<(Snapshot, Snapshot)>, Error> {
    let mut closed = changes(before, after);
    closed.retain(|change| {
        is_folder(change.before)
            && now.get(change.path) == Some(&Node::LeftOut)
            && change.path.symlink_metadata().is_ok_and(|found| found.is_dir())
    });
    if closed.is_empty() {
        return Ok(None);
    }
    let anchor = Anchor::above(before.root())?;
    for Change { path, .. } in &closed {
        let open = cap_std::fs::PermissionsExt::from_mode(0o700);
        anchor.dir.set_permissions(anchor.relative(path), open).map_err(at(path))?;
    }
    let (now, mut opened) = (before.again()?, after.clone());
    for Change { path, .. } in closed {
        if !is_folder(now.get(path)) {
            return Err(Error::Conflict(path.to_owned()));
        }
        opened.nodes.extend(now.under(path).map(|(path, node)| (RawPath(path.to_owned()), node.clone())));
    }
    Ok(Some((opened, now)))
}

fn finish(file: std::fs::File, mode: u32, (user, group): (u32, u32)) -> io::Result<()> {
    let metadata = file.metadata()?;
    // Only root may give a file away. Anyone else keeps it, and it must not then run as them.
    let is_owned =
        (metadata.uid(), metadata.gid()) == (user, group) || fchown(&file, Some(user), Some(group)).is_ok();
    file.set_permissions(PermissionsExt::from_mode(if is_owned { mode } else { mode & !SET_ID }))
}

/// Equal but for ownership, which not everyone can restore.
fn is_alike(left: Option<&Node>, right: Option<&Node>) -> bool {
    match (left, right) {
        (
            Some(Node::File { mode, sha256, .. }),
            Some(Node::File { mode: other, sha256: other_sha256, .. }),
        ) => (mode & !SET_ID, sha256) == (other & !SET_ID, other_sha256),
        (Some(Node::Folder { mode, .. }), Some(Node::Folder { mode: other, .. })) => {
            mode & !SET_ID == other & !SET_ID
        }
        _ => left == right,
    }
}

/// The states that a restore passes through: a path cleared for one of another kind, and a folder
/// whose mode is not set yet.
fn is_half_restored(now: Option<&Node>, old: Option<&Node>, new: Option<&Node>) -> bool {
    match now {
        None => old.is_some() && new.is_some() && is_folder(old) != is_folder(new),
        Some(Node::Folder { mode, .. }) => {
            (*mode & 0o777 == 0o700 && is_folder(old))
                || matches!(new, Some(Node::Folder { mode: closed, .. }) if closed | 0o700 == *mode)
        }
        Some(_) => false,
    }
}

/// Git rewrites these whenever someone so much as looks at a repository.
fn is_cache(path: &Path) -> bool {
    path.ends_with(".git/index") || path.ends_with(".git/FETCH_HEAD")
}

fn is_draft(path: &Path) -> bool {
    path.file_name()
        .and_then(|name| name.as_encoded_bytes().strip_prefix(DRAFT.as_bytes()))
        .is_some_and(|rest| Digest::parse(rest).is_some())
}

fn is_folder(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Folder { .. }))
}

const DRAFT: &str = ".veda-";
const SET_ID: u32 = 0o6000;
