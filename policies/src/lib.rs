//! From a [`Call`] to a decision. Synchronous, and free of I/O.

pub mod address;
mod budget;
mod call;
mod compile;
mod condition;
pub mod context;
mod decide;
pub mod detect;
pub mod governance;
pub mod group;
mod host;
mod index;
mod limit;
mod matcher;
mod mistake;
pub mod model;
mod packs;
mod path;
mod pattern;
pub mod results;
pub mod risk;
mod rule;
pub mod section;
pub mod shell;
mod sql;
pub mod workflow;

pub use budget::{Budget, Quote};
pub use call::{Args, Call, Effect, Http, Mcp, McpKind, Program, Scheme};
pub use compile::Sections;
pub use decide::{Denial, Grant, Needs, Policy};
pub use host::{Endpoint, Host, HostPattern};
pub use limit::{Limit, Per};
pub use mistake::{Mistake, nearest};
pub use path::UrlPath;
pub use pattern::Pattern;

/// Why text from a request cannot be given one meaning.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Ambiguity(pub String);
