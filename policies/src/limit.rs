//! `[[limit]]`: how many matching calls may go out in any one window of time.

use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;

use crate::matcher::Matcher;
use crate::section::{Text, duration, section_with_matchers, word};
use crate::{Call, Mistake};

section_with_matchers! {
    /// A limit as written.
    LimitSection { calls: Spanned<u32>, every: Text, per: Option<Text> }
}

pub struct Limit {
    pub name: Arc<str>,
    pub calls: u32,
    pub every: Duration,
    pub per: Per,
    matcher: Matcher,
}

/// Who shares a count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Per {
    #[default]
    Agent,
    Run,
    All,
}

impl Per {
    pub(crate) fn compile(text: Option<&Text>) -> Result<Self, Mistake> {
        text.map_or(Ok(Self::default()), |text| word(text, "scope"))
    }

    /// Names the count called `name` that this call adds to.
    pub fn key(self, name: &str, call: &Call) -> String {
        match self {
            Self::Agent => format!("{name}\nagent\n{}", call.agent),
            Self::Run => format!("{name}\nrun\n{}", call.run),
            Self::All => format!("{name}\nall"),
        }
    }
}

impl Limit {
    pub(crate) fn compile(
        section: &LimitSection,
        name: Arc<str>,
        operations: &[&str],
    ) -> Result<Self, Mistake> {
        if *section.calls.get_ref() == 0 {
            return Err(Mistake::new(section.calls.span(), "a limit allows at least one call")
                .help("to allow none, write a rule with `action = \"deny\"`"));
        }
        Ok(Self {
            name,
            calls: *section.calls.get_ref(),
            every: duration(&section.every)?,
            per: Per::compile(section.per.as_ref())?,
            matcher: Matcher::compile(&section.matchers(), operations)?,
        })
    }
}

impl AsRef<Matcher> for Limit {
    fn as_ref(&self) -> &Matcher {
        &self.matcher
    }
}
