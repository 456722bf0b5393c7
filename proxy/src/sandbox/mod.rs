//! Keeps a program from veda's own state and, under `veda run`, from every way out but the proxy.
//!
//! veda starts itself again to do this, because namespaces can only be entered by a process with one
//! thread. This is not a container: the program still has the user's files and the user's rights.

#[cfg(target_os = "linux")]
mod channel;
#[cfg(target_os = "linux")]
mod enter;
#[cfg(target_os = "linux")]
mod filters;
#[cfg(target_os = "linux")]
mod init;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(not(target_os = "linux"))]
mod unsupported;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[cfg(not(target_os = "linux"))]
pub(crate) use self::unsupported::{Channel, main, restrict};
#[cfg(target_os = "linux")]
pub(crate) use self::{channel::Channel, enter::main, filters::restrict};
use crate::clients;
use crate::config::Location;
use crate::gateway::Gateway;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    hidden: Vec<PathBuf>,
    read_only: Vec<PathBuf>,
    /// The links on the way to either, which must not be pointed elsewhere.
    links: Vec<PathBuf>,
    /// Absent for a wrapped server, which keeps the network and runs unshielded where it must.
    pub(crate) isolation: Option<Isolation>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Isolation {
    /// Where the run waits for the sandbox to report.
    pub(crate) channel: PathBuf,
    /// The run's socket for wrappers.
    pub(crate) relay: PathBuf,
    /// The ports that lead out: the proxy's, then each `--allow-port`.
    pub(crate) exits: Vec<u16>,
}

impl Spec {
    pub(crate) fn shielding(gateway: &Gateway) -> Self {
        let config = gateway.config.load();
        // Made now if need be, or the program could make it and so choose the next run's policy.
        let own_folder = Location::default_path()
            .ok()
            .and_then(|path| Some(path.parent()?.to_owned()))
            .filter(|folder| std::fs::create_dir_all(folder).is_ok());
        // Claude Code keeps its working state in the same file as its servers, and cannot run without writing it.
        let clients = clients::files(None)
            .into_iter()
            .map(|file| file.path)
            .filter(|path| !path.ends_with(".claude.json"));
        let hidden = [vec![gateway.home.path().to_owned()], config.secret_files.clone()].concat();
        let read_only: Vec<_> = own_folder
            .into_iter()
            .chain(config.protected.clone())
            .chain(clients)
            .chain(std::env::current_exe())
            .collect();
        let mut links = Vec::new();
        hidden
            .iter()
            .chain(&read_only)
            .chain([&gateway.home.as_named])
            .for_each(|path| add_links(path, &mut links));
        let real =
            |paths: Vec<PathBuf>| paths.into_iter().filter_map(|path| path.canonicalize().ok()).collect();
        Self { hidden: real(hidden), read_only: real(read_only), links, isolation: None }
    }

    pub(crate) fn isolating(self, isolation: Isolation) -> Self {
        Self { isolation: Some(isolation), ..self }
    }
}

/// Each symbolic link that is passed in following `path`, under its folder's real name.
fn add_links(path: &Path, links: &mut Vec<PathBuf>) {
    for step in path.ancestors() {
        let Some((target, name)) = step.read_link().ok().zip(step.file_name()) else { continue };
        let Some(folder) = step.parent().and_then(|folder| folder.canonicalize().ok()) else { continue };
        if !links.contains(&folder.join(name)) {
            links.push(folder.join(name));
            add_links(&folder.join(target), links);
        }
    }
}

/// What a command under Landlock may touch.
pub(crate) enum Reach<'a> {
    /// These files and folders and the system's programs, and no network.
    Read { roots: &'a [PathBuf], except: &'a [PathBuf] },
    /// It reads what the user can, and writes in the workspace and the temporary folder.
    Write { workspace: &'a Path },
}

/// Which of the sandbox's two processes this is.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Stage {
    Enter,
    Init,
}

pub(crate) const COMMAND: &str = "internal-sandbox";
