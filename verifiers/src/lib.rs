//! What is known about providers, as data: how to recognise each operation, what it does, and what
//! should be true afterwards. This crate does no I/O of its own.

mod catalog;
pub mod edits;
mod evidence;
mod expectation;
mod recipe;
mod route;
mod template;

pub use catalog::{Catalog, HttpRequest, Recognised};
pub use evidence::{Evidence, Judgement};
pub use expectation::Expectation;
pub use recipe::{Effect, FileUse, Operation, Recipe};

/// The SHA-256 of `bytes`, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    const_hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}
