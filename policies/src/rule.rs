//! `[[rule]]`.

use std::sync::Arc;

use toml::Spanned;

use crate::address::Reach;
use crate::matcher::{Matcher, each};
use crate::results::Results;
use crate::section::{Strings, Text, section_with_matchers, size, word};
use crate::{Call, Mistake};

section_with_matchers! {
    /// A rule as written.
    RuleSection {
        action: Text,
        treat_as: Option<Text>,
        irreversible: Option<Spanned<bool>>,
        private: Option<Spanned<bool>>,
        tunnel: Option<Spanned<bool>>,
        verify: Option<Text>,
        stamp: Option<Spanned<bool>>,
        shell: Option<Vec<Text>>,
        secrets: Option<Spanned<bool>>,
        results: Option<Text>,
        max_result: Option<Text>,
        content: Option<Spanned<Strings>>,
    }
}

pub(crate) struct Rule {
    pub(crate) name: Arc<str>,
    pub(crate) matcher: Matcher,
    pub(crate) action: Action,
    pub(crate) treats_as_read: bool,
    pub(crate) irreversible: bool,
    pub(crate) tunnel: bool,
    private: bool,
    pub(crate) waits: bool,
    pub(crate) stamps: bool,
    pub(crate) liberties: Vec<crate::shell::Liberty>,
    pub(crate) carries_secrets: bool,
    pub(crate) results: Results,
}

#[derive(PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Content {
    Private,
    Untrusted,
}

#[derive(PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Verify {
    Background,
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub(crate) enum Action {
    Allow,
    Hold,
    Deny,
}

#[derive(strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum TreatAs {
    Read,
}

impl Rule {
    pub(crate) fn compile(
        section: &RuleSection,
        name: Arc<str>,
        operations: &[&str],
    ) -> Result<Self, Mistake> {
        let is_set =
            |flag: &Option<Spanned<bool>>| flag.as_ref().filter(|flag| *flag.get_ref()).map(Spanned::span);
        let mut rule = Self {
            results: results(section, &name)?,
            carries_secrets: is_set(&section.secrets).is_some(),
            name,
            matcher: Matcher::compile(&section.matchers(), operations)?,
            action: word(&section.action, "action")?,
            treats_as_read: section
                .treat_as
                .as_ref()
                .map(|text| word::<TreatAs>(text, "treatment"))
                .transpose()?
                .is_some(),
            irreversible: is_set(&section.irreversible).is_some(),
            private: is_set(&section.private).is_some(),
            tunnel: is_set(&section.tunnel).is_some(),
            waits: section.verify.as_ref().map(|text| word(text, "way to verify")).transpose()?
                == Some(Verify::Wait),
            liberties: section
                .shell
                .iter()
                .flatten()
                .map(|text| word(text, "shell feature"))
                .collect::<Result<_, _>>()?,
            stamps: section.stamp.as_ref().is_none_or(|flag| *flag.get_ref()),
        };
        let flags = [&section.irreversible, &section.private, &section.tunnel, &section.secrets];
        let words = [&section.treat_as, &section.results, &section.max_result];
        let grant =
            flags.into_iter().find_map(is_set).or(words.into_iter().flatten().map(Spanned::span).next());
        if let (Action::Deny, Some(span)) = (rule.action, grant) {
            return Err(Mistake::new(span, "a rule that denies grants nothing")
                .help("remove this key, or make the rule `allow`"));
        }
        let matcher = &rule.matcher;
        let looks_inside = !(matcher.path.is_empty() && matcher.tool.is_empty() && matcher.server.is_empty())
            || matcher.reads_args();
        if let (Some(span), true) = (is_set(&section.tunnel), looks_inside || matcher.host.is_empty()) {
            return Err(Mistake::new(span, "a tunnel needs a `host`, and nothing inside it can be matched")
                .help("name the host and port, as in `host = \"github.com:22\"`, and remove `path`, `tool` and `args`"));
        }
        rule.matcher.passes_args_on = rule.action == Action::Hold && !rule.tunnel;
        Ok(rule)
    }

    /// How far this rule, which matches the call, lets it go.
    pub(crate) fn reach(&self, call: &Call) -> Reach {
        let names = |http: &crate::Http| {
            self.matcher.host.iter().any(|host| host.is_exact() && host.matches(&http.endpoint))
        };
        match call.http.as_ref().is_some_and(names) {
            true => Reach::Named,
            false if self.private => Reach::Private,
            false => Reach::Public,
        }
    }
}

fn results(section: &RuleSection, rule: &Arc<str>) -> Result<Results, Mistake> {
    let content: Vec<Content> =
        each(&section.content, |text, span| word(&Spanned::new(span, text.into()), "kind of content"))?;
    let treatment = section.results.as_ref().map(|text| word(text, "treatment")).transpose()?;
    let max_bytes = section.max_result.as_ref().map(|text| match size(text)? {
        // A lower cap would cut a protocol's own names and ids.
        ..256 => Err(Mistake::new(text.span(), "a cap is at least 256 bytes")),
        bytes => Ok(bytes.try_into().unwrap_or(usize::MAX)),
    });
    Ok(Results {
        treatment: treatment.map(|treatment| (treatment, Arc::clone(rule))),
        max_bytes: max_bytes.transpose()?,
        is_private: content.contains(&Content::Private),
        is_untrusted: content.contains(&Content::Untrusted),
    })
}

impl AsRef<Matcher> for Rule {
    fn as_ref(&self) -> &Matcher {
        &self.matcher
    }
}
