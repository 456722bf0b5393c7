//! Execution profiles: a call queues for a slot, across processes, and holds it until its answer starts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};
use uuid::Uuid;
use veda_policies::governance::Capacity;

use super::Case;
use crate::effects::Locks;
use crate::refusal::{Code, Refusal};

pub(super) struct Slot {
    lock: Option<Locks>,
    cooldown: Duration,
}

pub(super) async fn take(case: &Case, capacity: Capacity) -> Result<Slot, Refusal> {
    // In the order of arrival. A tool may make requests of its own, so those are counted apart.
    static QUEUES: [Mutex<()>; 3] = [const { Mutex::const_new(()) }; 3];
    static PLACES: Semaphore = Semaphore::const_new(MAX_QUEUED);
    let ([models, requests, tools], call) = (&QUEUES, &case.intake.call);
    let (queue, kind, most, cooldown) = match &call.http {
        _ if call.is_for_a_model() => (models, "model", capacity.model_calls, capacity.cooldown),
        Some(_) => (requests, "request", capacity.tool_calls, Duration::ZERO),
        None => (tools, "tool", capacity.tool_calls, Duration::ZERO),
    };
    let _place =
        PLACES.try_acquire().map_err(|_| Code::Overloaded.because("4,096 calls are queued already"))?;
    let agent = Arc::clone(&call.agent);
    let has_room = move |store: &crate::store::Store, holder, process: &str| {
        store.try_slot((kind, most), (&agent, capacity.agents), holder, process)
    };
    let queuing = async {
        // An agent that is at work must not wait behind one that waits for it to finish.
        let _turn = tokio::time::timeout(Duration::from_secs(5), queue.lock()).await;
        Locks::wait(&case.gateway, Uuid::new_v4(), PATIENCE, has_room).await
    };
    let lock = tokio::select! {
        lock = queuing => lock?.ok_or_else(|| Code::Overloaded.because("no slot came free in 10 minutes"))?,
        halt = case.gateway.watch.halted(&call.agent) => return Err(halt),
        () = case.gateway.draining.cancelled() => return Err(Code::Overloaded.because("veda is stopping")),
    };
    Ok(Slot { lock: Some(lock), cooldown })
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.cooldown.is_zero(), tokio::runtime::Handle::try_current()) {
            let (lock, rest) = (self.lock.take(), tokio::time::sleep(self.cooldown));
            runtime.spawn(async move { (rest.await, drop(lock)) });
        }
    }
}

const PATIENCE: Duration = Duration::from_secs(600);
const MAX_QUEUED: usize = 4096;
