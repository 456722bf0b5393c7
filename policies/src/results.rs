//! What rules say of the results that a call brings back.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

use crate::detect::injection;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Results {
    /// What to do about a sign of injection, and the rule that says so.
    pub treatment: Option<(Treatment, Arc<str>)>,
    /// The most bytes of any one text in a result.
    pub max_bytes: Option<usize>,
    pub is_private: bool,
    pub is_untrusted: bool,
}

/// The stricter wins, as `deny` beats `allow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Treatment {
    Trust,
    Redact,
    Refuse,
}

impl Results {
    pub(crate) fn add(&mut self, other: &Self) {
        self.treatment = self.treatment.take().max(other.treatment.clone());
        self.max_bytes = self.max_bytes.into_iter().chain(other.max_bytes).min();
        self.is_private |= other.is_private;
        self.is_untrusted |= other.is_untrusted;
    }

    pub fn is_treated(&self, treatment: Treatment) -> bool {
        self.treatment.as_ref().is_some_and(|(own, _)| *own == treatment)
    }

    /// Whether a result may have to be changed, and so cannot simply stream past.
    pub fn may_change(&self) -> bool {
        self.max_bytes.is_some() || self.is_treated(Treatment::Redact) || self.is_treated(Treatment::Refuse)
    }

    /// Redacts and caps each string of a JSON text, and leaves every other byte as it was.
    pub fn edit_json<'a>(&self, json: &'a str, redacts: bool) -> Cow<'a, str> {
        static STRING: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*""#).ok());
        let Some(string) = STRING.as_ref() else { return json.into() };
        string.replace_all(json, |found: &Captures<'_>| {
            let literal = found.get_match().as_str();
            // One that cannot be decoded, as with half a surrogate pair, is edited as it is spelled.
            let text = serde_json::from_str(literal).unwrap_or_else(|_| literal.trim_matches('"').to_owned());
            match self.edit(&text, redacts) {
                Cow::Borrowed(_) => literal.to_owned(),
                Cow::Owned(edited) => serde_json::Value::from(edited).to_string(),
            }
        })
    }

    /// The same for plain text.
    pub fn edit<'a>(&self, text: &'a str, redacts: bool) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        if redacts && injection::find(text.as_bytes()).is_some() {
            let redacted = injection::redact(&text);
            // A document inside the text may hide the instruction behind escapes of its own.
            text = if injection::find(redacted.as_bytes()).is_some() {
                self.edit_nested(&redacted)
            } else {
                redacted
            }
            .into();
        }
        match self.max_bytes.filter(|most| text.len() > *most) {
            Some(most) => {
                let kept = text.get(..text.floor_char_boundary(most)).unwrap_or_default();
                format!("{kept}\n[veda cut this from {} bytes]", text.len()).into()
            }
            None => text,
        }
    }

    fn edit_nested(&self, text: &str) -> String {
        let edited =
            serde_json::from_str::<serde::de::IgnoredAny>(text).ok().map(|_| self.edit_json(text, true));
        edited
            .filter(|edited| injection::find(edited.as_bytes()).is_none())
            .map_or_else(|| injection::REMOVED.into(), Cow::into_owned)
    }
}
