//! veda sits between an agent and its tools. Front ends (`http`, `mcp`) turn bytes into a call and
//! hand it to the `pipeline`; `review` reads back what was recorded.

#[macro_use]
mod terminal;

mod chores;
mod cli;
mod clients;
mod config;
mod console;
mod contracts;
mod custody;
mod demo;
mod effects;
mod environment;
mod export;
mod fleet;
mod gateway;
mod halt;
mod home;
mod http;
mod injector;
mod jwt;
mod keys;
mod launch;
mod license;
mod mcp;
mod metrics;
mod moment;
mod notify;
mod pipeline;
mod records;
mod redact;
mod refusal;
mod review;
mod sandbox;
mod scratch;
mod shell;
mod store;
mod upstream;
mod watch;
mod workflow;

pub use cli::main;

/// A panic while a lock was held leaves nothing here half-done, so poisoning is ignored.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs file or database work off the runtime's own threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
