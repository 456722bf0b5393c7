//! What processes share. Each subject has a file that states its logic once, in portable SQL; a
//! [`Database`] only runs transactions.

mod approvals;
mod budgets;
mod halts;
mod jobs;
mod locks;
mod marks;
mod nonces;
mod notes;
mod pins;
mod processes;
mod rates;
mod reviews;
mod sqlite;
mod steps;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::approvals::{OPEN_FOR, Standing};
pub(crate) use self::budgets::Charge;
pub(crate) use self::halts::{EVERY_AGENT, Halt};
pub(crate) use self::jobs::{Job, JobState};
pub(crate) use self::pins::ToolChange;
pub(crate) use self::rates::{Lease, LeaseRequest};
pub(crate) use self::sqlite::connect as connect_sqlite;
pub(crate) use self::steps::{Ending, Progress, StepState};
use crate::home::Home;

#[derive(Clone)]
pub(crate) struct Store(Arc<dyn Database>);

impl Store {
    pub(crate) fn open(home: &Home) -> Result<Self> {
        Ok(Self(Arc::new(sqlite::Sqlite::open(home)?)))
    }

    /// For async callers: every method of the store blocks.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // More would only queue for the database, each on a thread of its own.
        static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);
        let (store, _turn) = (self.clone(), TURNS.acquire().await);
        tokio::task::spawn_blocking(move || work(&store)).await.map_err(Error::new)?
    }

    fn transact<T>(&self, access: Access<'_>, work: impl FnOnce(&mut Sql<'_>) -> Result<T>) -> Result<T> {
        let (mut work, mut result) = (Some(work), None);
        self.0.transact(access, &mut |session| {
            result = work.take().map(|work| work(&mut Sql(session))).transpose()?;
            Ok(())
        })?;
        result.ok_or_else(|| Error::new("the transaction did not run"))
    }
}

trait Database: Send + Sync {
    /// Commits what `work` did if it succeeds, and none of it otherwise.
    fn transact(
        &self,
        access: Access<'_>,
        work: &mut dyn FnMut(&mut dyn Session) -> Result<()>,
    ) -> Result<()>;

    /// Marks `process`, which is this one, as alive for as long as it is.
    fn announce(&self, process: &str) -> Result<()>;

    fn is_alive(&self, process: &str) -> bool;

    /// Leaves as little as it can of what was deleted.
    fn purge(&self) -> Result<()>;
}

#[derive(Clone, Copy)]
enum Access<'a> {
    Read,
    /// Excludes other writers of the same scope, and survives a power cut.
    Durable(#[expect(dead_code, reason = "SQLite has one writer, whatever the scope")] &'a str),
    /// The same, for what is void after a power cut anyway.
    Fleeting(#[expect(dead_code, reason = "SQLite has one writer, whatever the scope")] &'a str),
}

/// Parameters (`?1`, `?2`) and cells are nulls, integers and text.
trait Session {
    fn execute(&mut self, sql: &str, parameters: &[Value]) -> Result<usize>;
    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Vec<Value>>>;
}

/// A [`Session`] that takes and gives tuples.
struct Sql<'a>(&'a mut dyn Session);

impl Sql<'_> {
    /// Returns how many rows changed.
    fn execute(&mut self, sql: &str, parameters: impl Serialize) -> Result<usize> {
        self.0.execute(sql, serde_json::to_value(parameters)?.as_array().map_or(&[], Vec::as_slice))
    }

    fn rows<T: DeserializeOwned>(&mut self, sql: &str, parameters: impl Serialize) -> Result<Vec<T>> {
        let rows =
            self.0.query(sql, serde_json::to_value(parameters)?.as_array().map_or(&[], Vec::as_slice))?;
        rows.into_iter().map(|cells| Ok(serde_json::from_value(cells.into())?)).collect()
    }

    /// The only column of each row.
    fn column<T: DeserializeOwned>(&mut self, sql: &str, parameters: impl Serialize) -> Result<Vec<T>> {
        Ok(self.rows::<(T,)>(sql, parameters)?.into_iter().map(|(cell,)| cell).collect())
    }
}

/// Times are stored as milliseconds since 1970.
pub(crate) fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

#[derive(Debug, thiserror::Error)]
#[error("the store cannot be used: {0}")]
pub(crate) struct Error(String);

impl Error {
    fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error)
    }
}

type Result<T> = std::result::Result<T, Error>;

/// A store's version is how many of these it has had. A released one never changes.
const MIGRATIONS: [&str; 2] = [include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];
