use std::process::ExitCode;

use anyhow::Result;

use super::{Places, name};
use crate::environment::operator_name;
use crate::gateway::Threads;
use crate::notify::{self, Notice, Occasion};
use crate::records::{Act, event};
use crate::store::{EVERY_AGENT, Store};
use crate::watch::POLL_INTERVAL;

/// Engages the kill switch: refuses every call and cuts open streams, in every process, until `resume`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda halt")]
pub(super) struct Halt {
    /// Halt only this agent
    #[arg(long, value_name = "NAME", value_parser = name)]
    agent: Option<String>,
}

/// Releases the kill switch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda resume")]
pub(super) struct Resume {
    /// Lift only this agent's own halt
    #[arg(long, value_name = "NAME", value_parser = name)]
    agent: Option<String>,
}

impl Halt {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        // First, and needing nothing else: no missing key or broken file may delay a halt.
        Store::open(&places.home()?)?.halt(self.agent.as_deref().unwrap_or(EVERY_AGENT), &operator_name())?;
        announce(places, event::HALTED, self.agent.as_deref(), "halted")
    }
}

impl Resume {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let store = Store::open(&places.home()?)?;
        let was_halted = store.resume(self.agent.as_deref().unwrap_or(EVERY_AGENT))?;
        if store.halts()?.iter().any(|halt| halt.agent == EVERY_AGENT) {
            anyhow::bail!("every agent is still halted; `veda resume` lifts that");
        }
        if !was_halted {
            say!("nothing was halted")?;
            return Ok(ExitCode::SUCCESS);
        }
        announce(places, event::RESUMED, self.agent.as_deref(), "resumed")
    }
}

/// Records the act, and returns once every process has had time to see it.
fn announce(places: &Places, event: &str, agent: Option<&str>, done: &str) -> Result<ExitCode> {
    let operator = operator_name();
    let act = Act { by: Some(&operator), subject: Some(agent.unwrap_or(EVERY_AGENT)), ..Act::default() };
    let recorded = places.operator_setup(done).and_then(|setup| {
        setup.run(Threads::One, async |gateway| {
            if event == event::HALTED {
                let target = agent.unwrap_or("every agent");
                notify::send(
                    gateway,
                    &Notice { occasion: Occasion::Halt, agent: &operator, call: None, target },
                );
            }
            Ok(gateway.note(event, &operator, &gateway.process, act)?)
        })
    });
    if let Err(error) = recorded {
        tell!("veda: this took effect, but is not in the ledger: {error:#}");
    }
    std::thread::sleep(POLL_INTERVAL * 5 / 4);
    say!("{done}: {}", agent.unwrap_or("every agent"))?;
    Ok(ExitCode::SUCCESS)
}
