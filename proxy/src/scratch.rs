//! A home that is thrown away.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};

use crate::config::Location;
use crate::environment::Environment;
use crate::gateway::Setup;
use crate::home::Home;

/// A folder with a home and a configuration of its own, removed on drop.
pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        tempfile::Builder::new().prefix("veda-").tempdir().map(Self).context("cannot make a temporary folder")
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn setup(&self, policy: &str, listeners: Vec<SocketAddr>) -> Result<Setup> {
        let location = Location::new(Some(&self.path().join("veda.toml")))?;
        fs::write(&location.path, policy)?;
        let (home, config) = (Home::open(&self.path().join("home"))?, location.load()?);
        Ok(Setup {
            home,
            environment: Environment::default(),
            location,
            config,
            role: "scratch".into(),
            listeners,
            is_resident: false,
            is_one_run: true,
            observes: false,
        })
    }
}
