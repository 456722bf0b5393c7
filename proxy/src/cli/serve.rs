use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use super::{AgentOptions, Places, address};
use crate::console::Console;
use crate::gateway::{Gateway, Threads};
use crate::http::Proxy;
use crate::http::server::Listener;
use crate::launch::termination;
use crate::pipeline::Admits;
use crate::terminal::say_json;

/// Runs the proxy as a sidecar; prints its addresses and its CA file when it is ready
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda serve --agent support-bot")]
pub(super) struct Serve {
    /// The proxy's address; port 0 picks one
    #[arg(long, default_value = "127.0.0.1:3128", value_name = "ADDR", value_parser = address)]
    listen: SocketAddr,
    /// The address for /health, /ready, /metrics and the console
    #[arg(long, default_value = "127.0.0.1:3100", value_name = "ADDR", value_parser = address)]
    admin: SocketAddr,
    #[command(flatten)]
    options: AgentOptions,
}

impl Serve {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let mut setup = self.options.setup(places, "serve")?;
        let admits = Admits::at(self.listen, &setup.config)?;
        // Each call can need two descriptors, and the usual soft limit is 1,024.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
        );
        let (listener, admin) = (Listener::bind(self.listen)?, Listener::bind(self.admin)?);
        setup.listeners = vec![listener.address, admin.address];
        setup.run(Threads::EveryCore, async |gateway| {
            let (stop, proxy) = (termination(), Proxy::new(gateway, &self.options.agent, admits)?);
            let ready = json!({ "proxy": listener.address, "admin": admin.address, "ca": proxy.interception.certificate.to_string_lossy() });
            listener.serve(proxy)?;
            Console::serve(admin, gateway, None)?;
            tell!("veda: only what is sent through the proxy is watched: not direct connections, and not the agent's own files");
            say_json(&ready)?;
            stop.await;
            drain(gateway).await;
            Ok(ExitCode::SUCCESS)
        })
    }
}

/// Lets the calls in hand finish. A second signal ends the wait.
pub(super) async fn drain(gateway: &Gateway) {
    tokio::select! {
        _ = gateway.drain(Duration::from_secs(20)) => {}
        () = termination() => {}
    }
}
