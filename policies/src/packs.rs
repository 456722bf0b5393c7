//! Built-in sets of rules, and of governance settings.

use serde::Deserialize;

use crate::Mistake;
use crate::governance::{self, Strictness};
use crate::section::{RuleSection, Text};

const RULES: [(&str, &str); 3] = [
    ("llm", include_str!("../packs/llm.toml")),
    ("registries", include_str!("../packs/registries.toml")),
    ("git-read", include_str!("../packs/git-read.toml")),
];

pub(crate) enum Pack {
    Rules(Vec<RuleSection>),
    Governance(Strictness),
}

impl Pack {
    pub(crate) fn named(name: &Text) -> Result<Self, Mistake> {
        #[derive(Deserialize)]
        struct File {
            rule: Vec<RuleSection>,
        }
        let is_it = |known: &str| known.eq_ignore_ascii_case(name.get_ref().trim());
        if let Some((_, strictness)) = governance::PACKS.into_iter().find(|(known, _)| is_it(known)) {
            return Ok(Self::Governance(strictness));
        }
        let (_, source) = RULES.into_iter().find(|(known, _)| is_it(known)).ok_or_else(|| {
            let known =
                RULES.map(|(known, _)| known).into_iter().chain(governance::PACKS.map(|(known, _)| known));
            Mistake::unknown(name.span(), "pack", name.get_ref(), known)
        })?;
        Ok(Self::Rules(toml::from_str::<File>(source)?.rule))
    }
}
