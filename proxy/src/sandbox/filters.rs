//! Landlock and seccomp.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    path_beneath_rules,
};
use nix::libc;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::Reach;
use crate::environment::usage;

/// Closes the ways out that namespaces leave open: typing into the terminal, sockets to a
/// hypervisor, io_uring (which seccomp cannot see into) and, where the kernel can, host sockets
/// that appear after the start.
pub(super) fn close_side_doors(relay: &Path) -> Result<()> {
    let when = |argument, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value,
        )?])
    };
    let (type_in, paste, vsock) = (0x5412, 0x541C, 40);
    let refused = [
        (libc::SYS_ioctl, vec![when(1, type_in)?, when(1, paste)?]),
        (libc::SYS_socket, vec![when(0, vsock)?]),
        (libc::SYS_io_uring_setup, Vec::new()),
    ];
    let filter = SeccompFilter::new(
        BTreeMap::from(refused),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM.cast_unsigned()),
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;

    let strict = Ruleset::default().set_compatibility(landlock::CompatLevel::HardRequirement);
    if let Ok(ruleset) = strict.handle_access(AccessFs::ResolveUnix | AccessFs::Refer) {
        ruleset
            .create()?
            .add_rules(path_beneath_rules(["/"], AccessFs::Refer))?
            .add_rules(path_beneath_rules([relay], AccessFs::ResolveUnix))?
            .restrict_self()?;
    }
    Ok(())
}

/// Applies to this process and to all that it starts.
pub(crate) fn restrict(reach: Reach<'_>) -> Result<()> {
    const SYSTEM: [&str; 14] = [
        "/usr",
        "/bin",
        "/sbin",
        "/lib",
        "/lib64",
        "/nix/store",
        "/etc/alternatives",
        "/etc/ld.so.cache",
        "/etc/localtime",
        "/etc/nsswitch.conf",
        "/etc/passwd",
        "/etc/group",
        "/dev/urandom",
        "/proc/self",
    ];
    let (all, read) = (AccessFs::from_all(ABI::V3), AccessFs::from_read(ABI::V3));
    let ruleset = Ruleset::default().handle_access(all)?;
    let ruleset = match reach {
        Reach::Read { roots, except } => {
            let listing = ruleset.handle_access(AccessNet::from_all(ABI::V4))?.create()?.add_rules(
                path_beneath_rules(roots.iter().filter(|root| root.is_dir()), AccessFs::ReadDir),
            )?;
            listing.add_rules(path_beneath_rules(SYSTEM, read))?.add_rules(path_beneath_rules(
                roots.iter().flat_map(|root| all_but(root, except)),
                AccessFs::ReadFile,
            ))?
        }
        Reach::Write { workspace } => {
            let writable = [workspace.to_owned(), std::env::temp_dir(), "/dev/shm".into()];
            ruleset
                .create()?
                .add_rules(path_beneath_rules(["/"], read))?
                .add_rules(path_beneath_rules(writable, all))?
        }
    };
    let status = ruleset.add_rules(path_beneath_rules(["/dev/null"], all))?.restrict_self()?;
    ensure!(
        status.ruleset != RulesetStatus::NotEnforced,
        usage!("this kernel has no Landlock; pass --cooperative to go on without it")
    );
    Ok(())
}

/// The fewest paths that cover `root` without any of `except`: Landlock can only grant.
fn all_but(root: &Path, except: &[PathBuf]) -> Vec<PathBuf> {
    let inside: Vec<_> = except.iter().filter(|path| path.starts_with(root)).cloned().collect();
    if inside.is_empty() {
        return vec![root.to_owned()];
    }
    let entries = std::fs::read_dir(root)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|_| !inside.iter().any(|path| path == root));
    entries
        .filter(|entry| !entry.path().is_symlink())
        .flat_map(|entry| all_but(&entry.path(), &inside))
        .collect()
}
