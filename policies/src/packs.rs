//! Built-in sets of rules.

use serde::Deserialize;

use crate::Mistake;
use crate::section::{RuleSection, Text};

const PACKS: [(&str, &str); 3] = [
    ("llm", include_str!("../packs/llm.toml")),
    ("registries", include_str!("../packs/registries.toml")),
    ("git-read", include_str!("../packs/git-read.toml")),
];

pub(crate) fn rules(name: &Text) -> Result<Vec<RuleSection>, Mistake> {
    #[derive(Deserialize)]
    struct Pack {
        rule: Vec<RuleSection>,
    }
    let found = PACKS.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name.get_ref().trim()));
    let (_, source) = found.ok_or_else(|| {
        Mistake::unknown(name.span(), "pack", name.get_ref(), PACKS.map(|(known, _)| known))
    })?;
    Ok(toml::from_str::<Pack>(source)?.rule)
}
