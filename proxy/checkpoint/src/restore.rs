//! Taking changes back, without touching anything that changed since.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use cap_std::fs::{OpenOptions, OpenOptionsExt};

use crate::snapshot::Anchor;
use crate::{Change, Digest, Error, Node, Snapshot, Vault, at, changes};

impl Snapshot {
    /// Checks that what turned `before` into `after` can be taken back from this state. A path that
    /// is already as it was before is fine, so a restore that was cut short can be run again.
    pub fn permits_undo(&self, before: &Snapshot, after: &Snapshot) -> Result<(), Error> {
        for Change { path, before: old, after: new } in changes(before, after) {
            let now = self.get(path);
            if !is_alike(now, new) && !is_alike(now, old) {
                return Err(Error::Conflict(path.to_owned()));
            }
            // A folder that is to go must hold nothing that someone else put there.
            if is_folder(now)
                && !is_folder(old)
                && let Some((stranger, _)) = self.under(path).find(|(inner, _)| after.get(inner).is_none())
            {
                return Err(Error::Conflict(stranger.to_owned()));
            }
        }
        Ok(())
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
        for step in &steps {
            match step.before {
                Some(Node::Folder { .. }) if is_folder(now.get(step.path)) => {}
                Some(node) => self.put(&anchor, step.path, node)?,
                None => {}
            }
        }
        // Modes go on last, so that a read-only folder can be filled first.
        for step in steps.iter().rev() {
            if let Some(Node::Folder { mode, owner }) = step.before {
                let folder = anchor.dir.open(anchor.relative(step.path));
                folder.and_then(|folder| finish(folder.into_std(), *mode, *owner)).map_err(at(step.path))?;
            }
        }
        let folders: BTreeSet<_> = steps.iter().filter_map(|step| step.path.parent()).collect();
        for folder in folders.into_iter().filter(|folder| folder.is_dir()) {
            anchor
                .dir
                .open(anchor.relative(folder))
                .and_then(|handle| handle.sync_all())
                .map_err(at(folder))?;
        }
        Ok(())
    }

    fn put(&self, anchor: &Anchor, path: &Path, node: &Node) -> Result<(), Error> {
        let name = anchor.relative(path);
        // The same name on every attempt, so that one left by a crash is replaced.
        let draft = name.with_file_name(format!(".veda-{}", Digest::of(name.as_os_str().as_encoded_bytes())));
        let _ = anchor.dir.remove_file(&draft);
        match node {
            Node::Folder { .. } => return anchor.dir.create_dir(name).map_err(at(path)),
            Node::Link { target } => anchor.dir.symlink_contents(&target.0, &draft).map_err(at(path))?,
            Node::File { mode, owner, sha256, .. } => {
                let created =
                    anchor.dir.open_with(&draft, OpenOptions::new().write(true).create_new(true).mode(0o600));
                let mut file = created.map_err(at(path))?.into_std();
                self.copy(*sha256, &mut file)?;
                finish(file, *mode, *owner).map_err(at(path))?;
            }
        }
        anchor.dir.rename(&draft, &anchor.dir, name).map_err(at(path))
    }
}

fn finish(file: std::fs::File, mode: u32, (user, group): (u32, u32)) -> io::Result<()> {
    let metadata = file.metadata()?;
    // Only root may give a file away. Anyone else keeps it, and it must not then run as them.
    let is_owned =
        (metadata.uid(), metadata.gid()) == (user, group) || fchown(&file, Some(user), Some(group)).is_ok();
    file.set_permissions(PermissionsExt::from_mode(if is_owned { mode } else { mode & !SET_ID }))?;
    file.sync_all()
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

fn is_folder(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Folder { .. }))
}

const SET_ID: u32 = 0o6000;
