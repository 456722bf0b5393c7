//! An append-only record of spans, one JSON line each, chained by HMAC.
//!
//! Each process appends to its own stream, so processes never wait for each other. Text that must
//! be erasable is not in the chain: it goes into the stream's *details* file.

mod chain;
mod layout;
mod read;
mod recover;
mod stream;
mod verify;
mod writer;

pub use chain::{Entry, Status, timestamp};
pub use layout::Layout;
pub use read::{Line, Lines};
pub use recover::recover;
pub use verify::{Finding, StreamReport, StreamState, verify_spans, verify_stream};
pub use writer::{Durability, Ledger, Receipt, Ticket};

/// The version of the stream format, stated in each stream's first record.
pub const FORMAT: u32 = 1;
