//! Noticing that the configuration has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::{Config, Location};

/// Polls, which also follows the swapped links of editors and of Kubernetes ConfigMaps.
pub(crate) struct Reloader {
    location: Location,
    loaded: Option<Vec<Stamp>>,
    last_seen: Vec<Stamp>,
}

type Stamp = Option<(u64, u64, i64, i64)>;

impl Reloader {
    pub(crate) fn new(mut location: Location) -> Self {
        // A file that goes missing must not bring back the starter policy.
        location.is_explicit |= location.path.exists();
        Self { location, loaded: None, last_seen: Vec::new() }
    }

    /// The new configuration or its mistakes, once for each change. A change counts when two polls
    /// agree, so that a file is not read while it is half written.
    pub(crate) fn poll(&mut self, current: &Config) -> Option<Result<Config>> {
        let stamp = |path| {
            fs::metadata(path).ok().map(|found| (found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
        };
        let seen: Vec<_> = current.sources.iter().map(stamp).collect();
        let is_steady = std::mem::replace(&mut self.last_seen, seen.clone()) == seen;
        if !is_steady || self.loaded.as_ref() == Some(&seen) {
            return None;
        }
        // The first time, only a change since start-up is news.
        let is_first = self.loaded.replace(seen).is_none();
        self.location.is_explicit |= self.location.path.exists();
        match self.location.load() {
            Ok(config) if is_first && config.digest == current.digest => None,
            loaded => Some(loaded),
        }
    }
}
