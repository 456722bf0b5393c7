//! A call's risk: a weighted sum of what is true of it and of its run, from 0 to 100.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Factor {
    Write,
    Irreversible,
    Sensitive,
    NewDestination,
    NestedEncoding,
    HiddenCharacters,
    LookAlikeHost,
    ReadPrivate,
    ReadUntrusted,
    ReadInjected,
}

impl Factor {
    pub fn weight(self) -> u8 {
        match self {
            Self::Write | Self::NewDestination | Self::ReadPrivate | Self::ReadUntrusted => 10,
            Self::Irreversible | Self::ReadInjected => 15,
            Self::Sensitive | Self::NestedEncoding | Self::HiddenCharacters => 20,
            Self::LookAlikeHost => 40,
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Write => "it changes something",
            Self::Irreversible => "it cannot be undone",
            Self::Sensitive => "it carries sensitive data",
            Self::NewDestination => "the run has not written there before",
            Self::NestedEncoding => "it holds text that an encoding conceals",
            Self::HiddenCharacters => "it holds hidden characters",
            Self::LookAlikeHost => "its host looks like another",
            Self::ReadPrivate => "the run has read private data",
            Self::ReadUntrusted => "the run has read untrusted content",
            Self::ReadInjected => "the run has read an injected instruction",
        }
    }
}

/// Fields are in canonical order, for the ledger.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Risk {
    pub factors: Vec<Factor>,
    pub score: u8,
}

impl Risk {
    /// Only the way that data is stolen is CRITICAL: private data, someone else's words, and a new way out.
    pub fn of(factors: impl IntoIterator<Item = (bool, Factor)>) -> Self {
        let factors: Vec<_> =
            factors.into_iter().filter_map(|(holds, factor)| holds.then_some(factor)).collect();
        let (has, sum) =
            (|factor| factors.contains(&factor), factors.iter().map(|factor| factor.weight()).sum::<u8>());
        let score = match has(Factor::ReadPrivate) && has(Factor::NewDestination) {
            true if has(Factor::ReadInjected) => 100,
            true if has(Factor::ReadUntrusted) => sum.clamp(CRITICAL, DEFAULT_CEILING),
            _ => sum.min(CRITICAL - 1),
        };
        Self { factors, score }
    }

    pub fn level(&self) -> &'static str {
        match self.score {
            ..MEDIUM => "LOW",
            MEDIUM..HIGH => "MEDIUM",
            HIGH..CRITICAL => "HIGH",
            CRITICAL.. => "CRITICAL",
        }
    }
}

impl std::fmt::Display for Risk {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let reasons: Vec<_> = self.factors.iter().map(|factor| factor.reason()).collect();
        write!(formatter, "{} ({}): {}", self.score, self.level(), reasons.join("; "))
    }
}

/// The hosts that rules name, against which others are compared.
pub(crate) struct Familiar {
    names: foldhash::HashSet<Box<str>>,
    outlines: std::sync::OnceLock<HashSet<String>>,
}

impl Familiar {
    pub(crate) fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self { names: names.chain(WELL_KNOWN).map(Box::from).collect(), outlines: Default::default() }
    }

    pub(crate) fn is_imitated_by(&self, host: &Host) -> bool {
        if host.address().is_some() || self.names.contains(host.as_str()) {
            return false;
        }
        let (name, _) = idna::domain_to_unicode(host.as_str());
        let outlines = self.outlines.get_or_init(|| self.names.iter().map(|name| outline(name)).collect());
        let parents = |name: &str| -> Vec<String> {
            std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
                .map(str::to_owned)
                .collect()
        };
        let is_imitation =
            |name: &String| !self.names.contains(name.as_str()) && outlines.contains(&outline(name));
        name.split('.').any(|label| !unicode_security::MixedScript::is_single_script(label))
            || parents(&name).iter().any(is_imitation)
    }
}

/// The same for names that a reader could confuse.
fn outline(name: &str) -> String {
    unicode_security::skeleton(name)
        .flat_map(char::to_lowercase)
        .map(|letter| if letter == 'i' { 'l' } else { letter })
        .collect()
}

const WELL_KNOWN: [&str; 12] = [
    "github.com",
    "gitlab.com",
    "google.com",
    "googleapis.com",
    "amazonaws.com",
    "microsoft.com",
    "openai.com",
    "anthropic.com",
    "stripe.com",
    "slack.com",
    "pypi.org",
    "npmjs.org",
];
pub(crate) const MEDIUM: u8 = 15;
pub(crate) const HIGH: u8 = 40;
pub(crate) const CRITICAL: u8 = 80;
/// Passed only where an injected instruction was actually seen.
pub(crate) const DEFAULT_CEILING: u8 = 90;
