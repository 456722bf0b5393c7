use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use super::{AgentOptions, Format, Places, show};
use crate::gateway::Threads;
use crate::http::Proxy;
use crate::http::server::Listener;
use crate::launch::{Forwarder, Launch, TrustFiles, exit_code, proxy_variables};
use crate::mcp::parent;
use crate::pipeline::Admits;
use crate::records::{Act, event};
use crate::review::{Report, Review, Subject};
use crate::store::Store;

/// Runs a command behind a private proxy, then reports the run; exits as the command did
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda run --agent researcher -- python agent.py")]
pub(super) struct Run {
    #[command(flatten)]
    options: AgentOptions,
    #[command(flatten)]
    format: Format,
    /// The agent's command line
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Run {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let (mut setup, listener) = (self.options.setup(places, "run")?, Listener::loopback()?);
        setup.listeners = vec![listener.address];
        let home = setup.home.clone();
        let (code, run, streams) = setup.run(Threads::EveryCore, async |gateway| {
            let (proxy, config) = (Proxy::new(gateway, &self.options.agent, Admits::OneAgent)?, gateway.config.load_full());
            let caller = proxy.identity.caller();
            let trust = TrustFiles::write(&proxy.interception.certificate, config.upstream.trust())?;
            let mut launch = Launch::new(self.command, Some(&config));
            launch.variables = proxy_variables(listener.address, &trust);
            let _socket = parent::Socket::serve(&proxy.identity, launch.variables.clone())?;
            listener.serve(proxy)?;

            tell!("veda: not confined: a program that ignores the proxy variables is not watched, nor are the agent's own files");
            let forwarder = Forwarder::new()?;
            let mut agent = tokio::process::Command::from(launch.command()?).spawn().map_err(|error| launch.cannot_start(&error))?;
            let forwarding = forwarder.start(agent.id().unwrap_or_default())?;
            let code = exit_code(agent.wait().await?);
            forwarding.close();
            super::serve::drain(gateway).await;
            let _ = gateway.note(event::RUN_ENDED, &caller.agent, &caller.run, Act { exit_status: Some(code), ..Act::default() });
            Ok((code, caller.run, gateway.ledger.streams()))
        })?;
        // The command's own output has standard output, and its status stands whatever happens here.
        let report = Review::of_streams(&home, &streams)
            .and_then(|review| Report::new(&review, &Store::open(&home)?, Subject::Run(run.to_string())));
        match report {
            Ok(report) if self.format.json => tell!("{}", serde_json::to_string(&report)?),
            Ok(report) => tell!("\n{}", show::summary(&report)),
            Err(error) => tell!("veda: cannot report run {run}: {error:#}"),
        }
        Ok(code.into())
    }
}
