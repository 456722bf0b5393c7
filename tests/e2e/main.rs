//! The binary, driven as its users drive it. These need only Rust; `interop/` has the real clients.
#![cfg(test)]

mod boundary;
mod commands;
mod envelopes;
mod files;
mod governance;
mod harness;
mod ledger;
mod origin;
mod proxy;
mod workspace;
mod wrapper;
