//! The ledger of a fleet: each process ships its streams to the database, and readers copy them back.

pub(crate) mod mirror;
mod shipper;

pub(crate) use self::shipper::Shipper;
