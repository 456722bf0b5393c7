//! Everything that one process holds on behalf of its calls, from start-up to shutdown.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;
use veda_checkpoint::Vault;
use veda_ledger::{Entry, Ledger, Status};

use crate::config::{Config, Location, Reloader};
use crate::effects::api::readback::{self, ReadBacks};
use crate::environment::Environment;
use crate::home::Home;
use crate::keys::{self, Keys};
use crate::mcp::inspect::LegacyStreams;
use crate::metrics::Metrics;
use crate::pipeline::{Exposures, Loops, Rates, Settlements};
use crate::records::{Act, event};
use crate::store::Store;
use crate::watch::{POLL_INTERVAL, Watch};
use crate::{blocking, custody, effects, export};

pub(crate) struct Gateway {
    pub(crate) process: String,
    pub(crate) home: Home,
    pub(crate) environment: Environment,
    pub(crate) location: Location,
    pub(crate) config: ArcSwap<Config>,
    pub(crate) keys: Keys,
    pub(crate) ledger: Ledger,
    pub(crate) store: Store,
    pub(crate) watch: Arc<Watch>,
    pub(crate) metrics: Metrics,
    pub(crate) rates: Rates,
    pub(crate) exposures: Exposures,
    pub(crate) loops: Loops,
    pub(crate) settlements: Settlements,
    is_one_run: bool,
    pub(crate) legacy_streams: LegacyStreams,
    pub(crate) read_backs: ReadBacks,
    pub(crate) observes: bool,
    /// Wakes calls that wait for a lock which this process held.
    pub(crate) lock_released: Notify,
    /// Connections and writes, which a drain waits for.
    pub(crate) tasks: TaskTracker,
    /// Those that are on their way, which the process stays for.
    pub(crate) notices: TaskTracker,
    pub(crate) draining: CancellationToken,
}

pub(crate) struct Setup {
    pub(crate) home: Home,
    pub(crate) environment: Environment,
    pub(crate) location: Location,
    pub(crate) config: Config,
    /// The command, as `veda status` shows it.
    pub(crate) role: String,
    pub(crate) listeners: Vec<SocketAddr>,
    /// It carries an agent's calls, and so stays long enough to do background work.
    pub(crate) is_resident: bool,
    /// It sees all that its agent does, from start to end.
    pub(crate) is_one_run: bool,
    pub(crate) observes: bool,
}

impl Setup {
    /// Runs `work` with a gateway. However it ends, the ledger is closed afterwards.
    pub(crate) fn run<T>(
        self,
        threads: Threads,
        work: impl AsyncFnOnce(&Arc<Gateway>) -> Result<T>,
    ) -> Result<T> {
        let is_parallel = matches!(threads, Threads::EveryCore)
            && std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let mut builder = if is_parallel {
            tokio::runtime::Builder::new_multi_thread()
        } else {
            tokio::runtime::Builder::new_current_thread()
        };
        let runtime = builder.enable_all().max_blocking_threads(32).build()?;
        let (location, is_resident) = (self.location.clone(), self.is_resident);
        let gateway = Arc::new(Gateway::open(self)?);
        if is_resident {
            let _ = gateway.act(event::POLICY_LOADED, &location.owner(), &gateway.config.load().digest);
        }
        let (polled, signed) = (Arc::downgrade(&gateway), Arc::downgrade(&gateway));
        std::thread::Builder::new().name("heads".into()).spawn(move || keep_signing(&signed))?;
        std::thread::Builder::new().name("poll".into()).spawn(move || poll(&polled, &location))?;
        // A command that ends in a moment would only take work from those that stay.
        if is_resident {
            runtime.spawn(keep_house(Arc::clone(&gateway)));
            runtime.spawn(readback::work(Arc::clone(&gateway)));
            gateway.notices.spawn_on(export::otlp::keep_sending(Arc::clone(&gateway)), runtime.handle());
        }
        let result = runtime.block_on(work(&gateway));
        gateway.draining.cancel();
        gateway.tasks.close();
        gateway.notices.close();
        runtime.block_on(gateway.notices.wait());
        // Calls that are still open record themselves as unknown as they are dropped.
        runtime.shutdown_timeout(Duration::from_millis(200));
        gateway.rates.return_unused(&gateway.store, true);
        let _ = gateway.loops.share(&gateway.store);
        let _ = gateway.store.leave(&gateway.process);
        match gateway.ledger.close() {
            Ok(heads) => drop(gateway.store.keep_notes(&heads)),
            Err(error) => tell!("veda: cannot close the ledger; the next process will: {error}"),
        }
        result
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// For one conversation, where handing work between threads only adds delay.
    One,
    EveryCore,
}

impl Gateway {
    fn open(setup: Setup) -> Result<Self> {
        let Setup { home, environment, location, config, role, listeners, observes, is_one_run, .. } = setup;
        let keys = Keys::open(&home, &environment)?;
        let store = Store::open(&home)?;
        let process = Uuid::new_v4().to_string();
        store.join(&process, &role, &listeners)?;
        let watch = Arc::new(Watch::new(store.clone())?);
        let ledger = Ledger::open(home.ledger(), keys.sealer.load_full()).with_context(|| {
            format!("LEDGER_UNAVAILABLE: cannot start a stream in {}", home.path().display())
        })?;
        Ok(Self {
            process,
            home,
            environment,
            location,
            config: ArcSwap::from_pointee(config),
            keys,
            ledger,
            store,
            watch,
            metrics: Metrics::default(),
            rates: Rates::default(),
            exposures: Exposures::default(),
            loops: Loops::default(),
            settlements: Settlements::default(),
            is_one_run,
            read_backs: ReadBacks::default(),
            legacy_streams: LegacyStreams::default(),
            observes,
            lock_released: Notify::new(),
            tasks: TaskTracker::new(),
            notices: TaskTracker::new(),
            draining: CancellationToken::new(),
        })
    }

    pub(crate) fn vault(&self) -> Vault {
        Vault::new(self.home.join("checkpoints"), self.config.load().retention.quota)
    }

    /// Records something that is not a call.
    pub(crate) fn note(&self, event: &str, agent: &str, run: &str, act: Act<'_>) -> std::io::Result<()> {
        self.record(event, (agent, run, None), act)
    }

    /// Records what an operator did, and to what. It is with the kernel on return.
    pub(crate) fn act(&self, event: &str, by: &str, subject: &str) -> std::io::Result<()> {
        self.note(event, by, &self.process, Act { by: Some(by), subject: Some(subject), ..Act::default() })?;
        self.ledger.flush()
    }

    /// The same, with any metadata that is in canonical form.
    pub(crate) fn record(
        &self,
        event: &str,
        (agent, run, call): (&str, &str, Option<Uuid>),
        metadata: impl serde::Serialize,
    ) -> std::io::Result<()> {
        let time = veda_ledger::timestamp(Timestamp::now());
        self.ledger.note(
            &Entry { agent, run, call, event, status: Status::Success, time: &time, metadata },
            None::<&()>,
        )
    }

    /// Whose reading makes a call risky. An agent that outlives this process, and may use others
    /// beside it, is known only by its name.
    pub(crate) fn scope<'a>(&self, agent: &'a Arc<str>, run: &'a Arc<str>) -> &'a Arc<str> {
        if self.is_one_run { run } else { agent }
    }

    /// Takes no more calls, and waits up to `patience` for those in hand and for their verdicts.
    pub(crate) async fn drain(&self, patience: Duration) {
        self.draining.cancel();
        self.tasks.close();
        let finishing = async {
            self.tasks.wait().await;
            while self.store.has_unjudged_jobs(&self.process).unwrap_or_default() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(patience, finishing).await;
    }

    /// Closes the streams and settles the writes that dead processes left.
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        effects::settle_inherited(self).await?;
        let gateway = Arc::clone(self);
        blocking(move || custody::recover(&gateway)).await
    }
}

/// On its own thread, so that a busy runtime cannot delay the kill switch.
fn poll(gateway: &Weak<Gateway>, location: &Location) {
    let mut reloader = Reloader::new(location.clone());
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let Some(gateway) = gateway.upgrade() else { return };
        let _ = gateway.loops.share(&gateway.store);
        let _ = gateway.watch.refresh();
        gateway.rates.return_unused(&gateway.store, false);
        match reloader.poll(&gateway.config.load()) {
            Some(Ok(config)) => {
                let _ = gateway.act(event::POLICY_LOADED, &location.owner(), &config.digest);
                gateway.config.store(Arc::new(config));
                tell!("veda: reloaded the configuration");
            }
            Some(Err(error)) => {
                tell!("veda: keeping the running policy, because the new one is broken: {error:#}")
            }
            None => {}
        }
    }
}

/// Signs a tree head each second, and follows a rotation of the keys.
fn keep_signing(gateway: &Weak<Gateway>) {
    let (mut generation, mut unkept) = (None, Vec::new());
    for pause in [100].into_iter().chain(std::iter::repeat(1000)) {
        std::thread::sleep(Duration::from_millis(pause));
        let Some(gateway) = gateway.upgrade() else { return };
        let found = Keys::generation(&gateway.home);
        if let Some(Ok(sealer)) = (found.is_some() && found != generation)
            .then(|| keys::read_sealer(&gateway.home, &gateway.environment))
        {
            // The ledger first: a stream may hold seals of the keys before its own, but not of those after.
            let sealer = Arc::new(sealer);
            if sealer.public_key() == gateway.keys.sealer.load().public_key()
                || gateway.ledger.rotate(Arc::clone(&sealer)).is_ok()
            {
                (generation, _) = (found, gateway.keys.sealer.store(sealer));
            }
        }
        for head in gateway.ledger.sign_heads() {
            unkept.retain(|older: &veda_ledger::Note| older.subject != head.subject);
            unkept.push(head);
        }
        if gateway.store.keep_notes(&unkept).is_ok() {
            unkept.clear();
        }
    }
}

async fn keep_house(gateway: Arc<Gateway>) {
    loop {
        // Each is tried again on the next round, and calls report a broken store or ledger themselves.
        let _ = gateway.tasks.track_future(gateway.recover()).await;
        let _ = gateway.store.run(Store::forget_idle_counters).await;
        gateway.config.load().upstream.sweep();
        gateway.exposures.sweep();
        tokio::time::sleep(Duration::from_secs(10)).await;
        let _ = gateway.store.run(Store::forget_lapsed).await;
        let collecting = Arc::clone(&gateway);
        let _ = blocking(move || {
            effects::retention::collect_if_due(&collecting).and(custody::tend_if_due(&collecting))
        })
        .await;
    }
}
