//! A run's own edits to its workspace.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{Process, Veda};

/// Each path's mode, with its content or its target.
fn listing(path: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let target = fs::read_link(path).map(|target| target.into_os_string().into_encoded_bytes());
    let mode = fs::symlink_metadata(path).unwrap().permissions().mode();
    let own = (path.to_owned(), (mode, target.or_else(|_| fs::read(path)).unwrap_or_default()));
    let inner = fs::read_dir(path).into_iter().flatten().flat_map(|entry| listing(&entry.unwrap().path()));
    inner.chain([own]).collect()
}

/// Steps that cannot be taken are skipped.
fn disturb(root: &Path, random: &mut fastrand::Rng) {
    let path = (0..random.usize(1..4)).fold(root.to_owned(), |path, _| path.join(random.u8(..5).to_string()));
    if random.u8(..4) == 0 {
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    }
    let _ = fs::create_dir_all(path.parent().unwrap());
    let _ = match random.u8(..6) {
        0 => fs::create_dir(&path),
        1 => symlink("missing/target", &path),
        2 => fs::set_permissions(&path, PermissionsExt::from_mode(0o700 | random.u32(..0o100))),
        _ => fs::write(&path, random.u64(..).to_string()),
    };
}

#[test]
fn an_old_file_under_a_new_name_is_not_the_runs_work() {
    let veda = Veda::new("");
    veda.write("work/old", "yesterday");
    let contract =
        veda.write("work/VERIFY.md", "```toml\n[[check]]\nname = 'report'\nfile = 'report'\n```\n");
    for (status, script) in [(3, "cp old report"), (0, "echo today > report")] {
        veda.expect(
            status,
            &["run", "--cooperative", "--workspace", ".", "--contract", &contract, "--", "sh", "-c", script],
        );
    }
}

#[test]
fn an_undo_that_is_killed_at_any_point_resumes_and_loses_nothing() {
    for seed in 0..10 {
        let (veda, mut random) = (Veda::new(""), fastrand::Rng::with_seed(seed));
        let work = veda.path("work");
        (0..150).for_each(|_| disturb(&work, &mut random));
        let before = listing(&work);
        let agent =
            ["run", "--cooperative", "--workspace", ".", "--", "sh", "-c", "echo ready; exec sleep 60"];
        let mut run = Process::spawn(veda.command(&agent));
        run.read_line();
        (0..150).for_each(|_| disturb(&work, &mut random));
        run.stop(Signal::TERM);
        assert_ne!(listing(&work), before);

        let id = veda.json(&["show", "last"])["run"].as_str().unwrap().to_owned();
        // Each attempt lives a little longer, so the kills fall all along the undo.
        for lifetime in std::iter::successors(Some(5), |last| Some(last + random.u64(1..=last / 4 + 1))) {
            let mut undo = Process::spawn(veda.command(&["undo", &id, "--yes"]));
            std::thread::sleep(Duration::from_millis(lifetime));
            if let Some(status) = undo.stop(Signal::KILL) {
                assert_eq!(status, 0, "seed {seed}");
                break;
            }
        }
        assert_eq!(listing(&work), before, "seed {seed}");
        assert_ne!(veda.run(&["ledger", "verify"]).status, 1, "seed {seed}");
    }
}
