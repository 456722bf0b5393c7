//! `veda completions` and `veda man`: the command line, described to a shell and to `man`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};

use super::Cli;

/// Print a shell's completions
#[derive(Args)]
#[command(after_help = "Example:\n  veda completions bash > ~/.local/share/bash-completion/completions/veda")]
pub(super) struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

/// Print the man page, or write one for each command
#[derive(Args)]
#[command(after_help = "Example:\n  veda man --to ~/.local/share/man/man1")]
pub(super) struct Man {
    /// Where the pages go
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
}

impl Completions {
    pub(super) fn run(self) -> Result<ExitCode> {
        // The generator panics on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "veda", &mut script);
        io::stdout().write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Man {
    pub(super) fn run(self) -> Result<ExitCode> {
        match self.to {
            None => clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?,
            Some(folder) => std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
                .with_context(|| format!("cannot write to {}", folder.display()))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
