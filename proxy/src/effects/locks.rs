//! Orders the writes to one resource, across processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::gateway::Gateway;
use crate::refusal::{Code, Refusal};
use crate::store::{self, Store};

/// Released on drop, or by whichever process finds this one dead.
pub(crate) struct Locks {
    pub(super) gateway: Arc<Gateway>,
    holder: Uuid,
}

impl Locks {
    pub(crate) async fn acquire(
        gateway: &Arc<Gateway>,
        holder: Uuid,
        resources: Vec<String>,
    ) -> Result<Self, Refusal> {
        let are_free =
            move |store: &Store, holder, process: &str| store.try_lock(&resources, holder, process);
        let locks = Self::wait(gateway, holder, PATIENCE, are_free).await?;
        locks.ok_or_else(|| {
            Code::CheckpointFailed.because("another call has been changing the same thing for 60 seconds")
        })
    }

    /// Tries to `take` locks for a holder in a process, until it succeeds or `patience` ends.
    pub(crate) async fn wait(
        gateway: &Arc<Gateway>,
        holder: Uuid,
        patience: Duration,
        take: impl Fn(&Store, Uuid, &str) -> Result<bool, store::Error> + Send + Sync + 'static,
    ) -> Result<Option<Self>, Refusal> {
        let (take, started) = (Arc::new(take), Instant::now());
        // Made first, so that locks taken just as the caller gives up are still released.
        let locks = Arc::new(Self { gateway: Arc::clone(gateway), holder });
        loop {
            let released = gateway.lock_released.notified();
            let (take, held) = (Arc::clone(&take), Arc::clone(&locks));
            if gateway.store.run(move |store| take(store, holder, &held.gateway.process)).await? {
                return Ok(Arc::into_inner(locks));
            }
            if started.elapsed() > patience {
                return Ok(None);
            }
            let pause = (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100));
            if tokio::time::timeout(pause, released).await.is_err() && pause.as_millis() == 100 {
                // The holder may have died.
                let _ = super::settle_inherited(gateway).await;
            }
        }
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        let (gateway, holder) = (Arc::clone(&self.gateway), self.holder);
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let release = async move {
            gateway.outlast_outage(move |store| store.unlock(holder)).await;
            gateway.lock_released.notify_waiters();
        };
        self.gateway.tasks.spawn_on(release, &runtime);
    }
}

const PATIENCE: Duration = Duration::from_secs(60);
