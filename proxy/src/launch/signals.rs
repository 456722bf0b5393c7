//! Signals: those that stop veda, and those that it passes on.

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tokio::signal::unix::{SignalKind, signal};

/// Listens from the moment that it is called, and ends at the first request to stop.
pub(crate) fn termination() -> impl Future<Output = ()> {
    let listeners = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    async move {
        let [Ok(mut terminate), Ok(mut interrupt), Ok(mut hangup)] = listeners else {
            return std::future::pending().await;
        };
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}

/// Made before the child is, so that no signal is lost in between.
pub(crate) struct Forwarder(SignalsInfo<WithRawSiginfo>);

impl Forwarder {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(SignalsInfo::new([SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2])?))
    }

    /// Passes signals to `child` until the returned handle is closed.
    pub(crate) fn start(mut self, child: u32) -> Result<signal_hook::iterator::Handle> {
        let (handle, child) = (self.0.handle(), Pid::from_raw(child.try_into()?));
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            // A terminal sends its keys' signals to the child too, and a second Ctrl-C often means "quit now".
            let relayed = self.0.forever().filter(|info| {
                !(matches!(info.si_signo, SIGINT | SIGQUIT) && info.si_code == SENT_BY_KERNEL)
            });
            for (child, signal) in relayed.filter_map(|info| child.zip(Signal::from_named_raw(info.si_signo)))
            {
                let _ = kill_process(child, signal);
            }
        })?;
        Ok(handle)
    }
}

const SENT_BY_KERNEL: i32 = if cfg!(target_os = "linux") { 0x80 } else { 0 };
