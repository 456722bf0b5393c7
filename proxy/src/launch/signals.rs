//! Signals: those that stop veda, and those that it passes on.

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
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
        Ok(Self(SignalsInfo::new([SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD])?))
    }

    /// Passes signals to `child` until the returned handle is closed.
    pub(crate) fn start(mut self, child: u32) -> Result<signal_hook::iterator::Handle> {
        let handle = self.0.handle();
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(move || self.0.forever().for_each(|info| pass_on(info.si_signo, info.si_code, child)))?;
        Ok(handle)
    }

    /// The same on this thread, until `child` ends. Reaps every orphan too. Returns the child's exit code.
    #[cfg(target_os = "linux")]
    pub(crate) fn wait_for(mut self, child: u32) -> Result<u8> {
        loop {
            while let Some((ended, status)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG)? {
                if ended.as_raw_nonzero().get().cast_unsigned() == child {
                    return Ok(super::exit_code(std::os::unix::process::ExitStatusExt::from_raw(
                        status.as_raw(),
                    )));
                }
            }
            self.0.wait().for_each(|info| pass_on(info.si_signo, info.si_code, child));
        }
    }
}

/// A terminal sends its keys' signals to the child too, and a second Ctrl-C often means "quit now".
fn pass_on(number: i32, origin: i32, child: u32) {
    let is_passed = number != SIGCHLD && !(matches!(number, SIGINT | SIGQUIT) && origin == SENT_BY_KERNEL);
    if let (true, Some(child), Some(signal)) =
        (is_passed, Pid::from_raw(child.cast_signed()), Signal::from_named_raw(number))
    {
        let _ = kill_process(child, signal);
    }
}

const SENT_BY_KERNEL: i32 = if cfg!(target_os = "linux") { 0x80 } else { 0 };
