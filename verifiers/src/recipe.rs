//! A recipe file.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use crate::Expectation;
use crate::route::Route;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(default, rename = "version")]
    _version: Version,
    pub name: String,
    /// Where the provider is: names with `*` wildcards, and a port if only one is meant.
    #[serde(default, deserialize_with = "one_or_many")]
    pub host: Vec<String>,
    /// An MCP server is this provider if it offers all of these tools.
    #[serde(default)]
    pub tools: Vec<String>,
    /// The tool that lists the folders against which relative paths resolve, one on each line.
    pub roots_tool: Option<String>,
    #[serde(rename = "operation")]
    pub operations: Vec<Arc<Operation>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    pub name: Arc<str>,
    pub effect: Effect,
    #[serde(default, deserialize_with = "one_or_many")]
    pub(crate) tool: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub(crate) method: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub(crate) path: Vec<Route>,
    /// What must also be true of `/args` and `/query`. The first operation that matches is the one.
    #[serde(default)]
    pub(crate) when: Vec<Expectation>,
    /// The arguments that name files, each under a name that `expect` can use.
    #[serde(default)]
    pub files: BTreeMap<String, FileUse>,
    #[serde(default)]
    pub expect: Vec<Expectation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    Reversible,
    Irreversible,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileUse {
    /// A JSON Pointer into the arguments, to a path or a list of them.
    pub at: String,
    /// All that a folder holds is affected too.
    #[serde(default)]
    pub tree: bool,
    /// A JSON Pointer to a list of edits to this file.
    pub edits: Option<String>,
}

impl Recipe {
    pub fn parse(source: &str) -> Result<Self, toml::de::Error> {
        toml::from_str(source)
    }

    /// What is wrong with an operation that parsed, and its name.
    pub fn flaw(&self) -> Option<(&str, &'static str)> {
        self.operations.iter().find_map(|operation| {
            let is_http = !operation.method.is_empty() && !operation.path.is_empty();
            let flaw = if is_http != operation.tool.is_empty() {
                "needs either `tool`, or `method` and `path`"
            } else if !is_http && self.tools.is_empty() {
                "names a tool, so the recipe needs `tools`, the list by which its server is recognised"
            } else if operation.effect == Effect::Reversible && operation.files.is_empty() {
                "is reversible, so it must say what to save"
            } else {
                return None;
            };
            Some((&*operation.name, flaw))
        })
    }
}

/// The version of the recipe format. There is only 1.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "u32")]
struct Version;

impl TryFrom<u32> for Version {
    type Error = &'static str;

    fn try_from(version: u32) -> Result<Self, Self::Error> {
        if version == 1 { Ok(Self) } else { Err("this release reads recipes of version 1") }
    }
}

pub(crate) fn one_or_many<'de, D: serde::Deserializer<'de>, T: serde::de::DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) => items,
        one => vec![one],
    };
    items
        .into_iter()
        .map(|item| T::deserialize(item).map_err(|error| serde::de::Error::custom(error.message())))
        .collect()
}
