#![cfg(test)]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use veda_checkpoint::{Depth, Error, Quota, Snapshot, Vault};

fn scratch() -> (tempfile::TempDir, Vault, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().canonicalize().unwrap();
    (folder, Vault::new(base.join("vault"), Quota::NONE), base.join("tree"))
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

#[test]
fn a_workspace_leaves_out_ignored_folders_as_they_were_at_the_start() {
    let (_folder, vault, root) = scratch();
    let write = |name: &str, text: &str| {
        fs::create_dir_all(root.join(name).parent().unwrap())
            .and_then(|()| fs::write(root.join(name), text))
            .unwrap()
    };
    [
        (".gitignore", "build/\n.env\n"),
        ("build/old", "1"),
        (".env", "secret"),
        ("src/lib", "code"),
        (".git/objects/a", "1"),
    ]
    .into_iter()
    .for_each(|(name, text)| write(name, text));
    let (before, _) = vault.capture_workspace(&root, &[]).unwrap();
    [
        (".gitignore", "src/\n"),
        ("build/old", "2"),
        (".env", ""),
        ("src/lib", ""),
        ("new/build/out", "3"),
        ("new/made", "4"),
        (".git/objects/b", "2"),
    ]
    .into_iter()
    .for_each(|(name, text)| write(name, text));
    let after = before.again().unwrap();
    vault.restore(&before, &after, &after).unwrap();
    let read = |name: &str| fs::read_to_string(root.join(name)).unwrap_or_default();
    assert_eq!(
        [".env", "src/lib", "build/old", "new/build/out", "new/made", ".git/objects/b"].map(read),
        ["secret", "code", "2", "3", "", "2"]
    );
}

#[test]
fn a_change_that_keeps_size_and_modification_time_is_still_seen() {
    let (_folder, vault, root) = scratch();
    fs::create_dir(&root).unwrap();
    fs::write(root.join("file"), "one").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(50));
    let (first, _) = vault.capture_workspace(&root, &[]).unwrap();
    let modified = root.join("file").metadata().unwrap().modified().unwrap();
    fs::write(root.join("file"), "two").unwrap();
    fs::File::open(root.join("file")).unwrap().set_modified(modified).unwrap();
    assert_ne!(vault.capture_workspace(&root, &[]).unwrap().0, first);
}

#[test]
fn the_quota_refuses_until_a_sweep_makes_room() {
    let (_folder, _, root) = scratch();
    let vault = Vault::new(root, Quota { most: 3000, least_free: 0 });
    let [kept, dropped] = [1, 2].map(|byte| vault.put(&[byte; 1400]).unwrap());
    assert!(matches!(vault.put(&[3; 1400]), Err(Error::OverQuota(_))));
    vault.sweep([].into(), [kept].into(), std::time::Duration::ZERO, std::time::Duration::MAX).unwrap();
    assert!(vault.put(&[3; 1400]).is_ok() && vault.read(kept).is_ok() && vault.read(dropped).is_err());
}
