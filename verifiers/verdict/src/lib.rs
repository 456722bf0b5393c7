//! From what was expected and what was observed to PASS, FAIL or INCONCLUSIVE.
//!
//! This crate has no dependencies, does no I/O and reads no clock: the same evidence always gives
//! the same verdict, and all that decides one can be read here.

mod assertion;
mod check;
mod creation;
mod decimal;
mod ruling;
mod time;
mod value;

pub use assertion::{Assertion, Predicate, Sha256, Truth};
pub use check::{Check, Wanted};
pub use creation::{Candidate, Creation, Lifecycle, Listing, Mark, Marker, Time};
pub use decimal::Decimal;
pub use ruling::{Confidence, Ruling, Verdict};
pub use value::Value;
