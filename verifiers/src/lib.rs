//! What is known about providers, as data: how to recognise each operation, what it does, how to
//! read its result back and how to undo it. One engine runs every recipe, and reaches providers only
//! through the [`Provider`] that it is given.

mod catalog;
pub mod codec;
pub mod contract;
pub mod edits;
mod evidence;
mod expectation;
mod inquiry;
pub mod marker;
mod provider;
pub mod raw;
mod reader;
mod recipe;
mod resource;
mod revert;
mod route;
mod stamp;
mod template;

pub use catalog::{Catalog, HttpRequest, Recognised};
pub use evidence::{Evidence, Judgement, Sighting};
pub use expectation::Expectation;
pub use inquiry::{Inquiry, Sent};
pub use provider::{Provider, Reply, Request, Trouble};
pub use reader::{Artifact, Reader};
pub use recipe::{Action, Effect, FileUse, Operation, Recipe};
pub use resource::Resource;
pub use revert::Reversal;
pub use stamp::Stamped;

/// The SHA-256 of `bytes`, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    const_hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}
