#![cfg(test)]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use veda_checkpoint::{Depth, Error, Snapshot, Vault};

fn scratch() -> (tempfile::TempDir, Vault, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().canonicalize().unwrap();
    (folder, Vault::new(base.join("vault")), base.join("tree"))
}

/// Makes, replaces or removes something at a random path. Steps that cannot be taken are skipped.
fn disturb(root: &Path, random: &mut fastrand::Rng) {
    let names: [&[u8]; 4] = [b"a", b"b c", b"%41\n", b"\xff\xfe"];
    let mut path = root.to_owned();
    for _ in 0..random.usize(0..4) {
        path.push(OsStr::from_bytes(names[random.usize(..names.len())]));
    }
    if random.bool() {
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    }
    let _ = fs::create_dir_all(path.parent().unwrap());
    let _ = match random.u8(..5) {
        0 => fs::create_dir(&path),
        1 => symlink("missing/target", &path),
        2 => fs::set_permissions(&path, PermissionsExt::from_mode(0o700 | random.u32(..0o100))),
        3 => fs::write(&path, (0..random.usize(..200)).map(|_| random.u8(..)).collect::<Vec<_>>()),
        _ => Ok(()),
    };
}

#[test]
fn random_changes_to_random_trees_are_taken_back_exactly() {
    for seed in 0..60 {
        let (_folder, vault, root) = scratch();
        let mut random = fastrand::Rng::with_seed(seed);
        (0..20).for_each(|_| disturb(&root, &mut random));
        let (before, digest) = vault.capture(&root, Depth::Tree).unwrap();
        (0..8).for_each(|_| disturb(&root, &mut random));
        let after = before.again().unwrap();
        for _attempt in 0..2 {
            vault.restore(&vault.load(digest).unwrap(), &after, &before.again().unwrap()).unwrap();
            assert_eq!(before.again().unwrap(), before, "seed {seed}");
        }
    }
}

#[test]
fn a_later_edit_or_a_strangers_file_stops_the_restore() {
    for later in ["made/file", "made/stranger"] {
        let (_folder, vault, root) = scratch();
        let (before, _) = vault.capture(&root, Depth::Tree).unwrap();
        fs::create_dir_all(root.join("made")).unwrap();
        fs::write(root.join("made/file"), "the agent's").unwrap();
        let after = before.again().unwrap();
        fs::write(root.join(later), "a person's").unwrap();
        let now = before.again().unwrap();
        let error = vault.restore(&before, &after, &now).unwrap_err();
        assert!(matches!(error, Error::Conflict(path) if path == root.join(later)));
        assert_eq!(before.again().unwrap(), now);
    }
}

#[test]
fn a_damaged_copy_is_found_before_anything_is_removed() {
    let (_folder, vault, root) = scratch();
    fs::write(&root, "original").unwrap();
    let (before, _) = vault.capture(&root, Depth::Tree).unwrap();
    let copies = Snapshot::survey(&root.with_file_name("vault"), Depth::Tree).unwrap();
    let (copy, _) =
        copies.iter().find(|(path, _)| fs::read(path).is_ok_and(|bytes| bytes == b"original")).unwrap();
    fs::write(copy, "0riginal").unwrap();
    fs::write(&root, "newer").unwrap();
    let after = before.again().unwrap();
    assert!(matches!(vault.restore(&before, &after, &after), Err(Error::Damaged(_))));
    assert_eq!(fs::read(&root).unwrap(), b"newer");
}

#[test]
fn a_folder_that_became_a_link_is_not_followed() {
    let (_folder, vault, root) = scratch();
    fs::create_dir(&root).unwrap();
    let (before, _) = vault.capture(&root.join("file"), Depth::Tree).unwrap();
    fs::rename(&root, root.with_file_name("elsewhere")).unwrap();
    symlink("elsewhere", &root).unwrap();
    assert!(matches!(before.again(), Err(Error::Conflict(_))));
}
