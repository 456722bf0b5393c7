//! What a write does to the world: saving the state before it, reading back the state after it,
//! and taking it back.

pub(crate) mod api;
pub(crate) mod course;
pub(crate) mod files;
mod locks;
pub(crate) mod paths;
pub(crate) mod retention;
mod settle;
mod shelf;
pub(crate) mod undo;
pub(crate) mod workspace;

use serde::{Deserialize, Serialize};

pub(crate) use self::course::Course;
pub(crate) use self::locks::Locks;
pub(crate) use self::settle::{Guarded, masker, settle_inherited};
pub(crate) use self::shelf::Shelf;

/// How to read one call back and undo it. Stored with its job, so a released shape stays readable.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Plan {
    Files(files::FilePlan),
    Api(Box<api::ApiPlan>),
}

impl Plan {
    /// The name of the lock on a provider's artifact.
    pub(crate) fn resource(&self) -> Option<String> {
        if let Self::Api(plan) = self { plan.resource() } else { None }
    }
}
