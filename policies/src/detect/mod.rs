//! Looks through the text of calls and results for what policy must know of.

mod classes;
pub mod injection;
mod layers;
mod secrets;

use std::sync::Arc;

use self::classes::DataClass;
pub use self::classes::DataClassSection;
pub use self::layers::spellings;
pub use self::secrets::{KnownSecret, Secrets};
use crate::{Endpoint, Mistake};

pub struct Detectors {
    secrets: Secrets,
    classes: Vec<DataClass>,
}

/// Where a call's text is going.
#[derive(Clone, Copy)]
pub struct Recipient<'a> {
    pub endpoint: Option<&'a Endpoint>,
    pub server: Option<&'a str>,
    /// The names of the recipes that apply there.
    pub providers: &'a dyn Fn(&str) -> bool,
    pub is_model: bool,
}

/// What some text holds. It never quotes the text.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// A secret that does not belong to the recipient.
    pub secret: Option<Arc<str>>,
    /// The same, but only as the way that the call signs in, which a self-hosted service may well ask for.
    pub foreign_login: Option<Arc<str>>,
    /// A data class that may not go to the recipient.
    pub barred_class: Option<Arc<str>>,
    /// It holds any data class, even one that may go there.
    pub is_sensitive: bool,
    /// It holds a configured secret, even one that belongs there.
    holds_secret: bool,
    pub is_nested: bool,
    pub has_hidden_characters: bool,
}

impl Findings {
    /// Whether the text is not for the record.
    pub fn is_confidential(&self) -> bool {
        self.holds_secret || self.is_sensitive || self.secret.is_some()
    }
}

impl Detectors {
    pub fn new(secrets: Secrets, classes: &[DataClassSection]) -> Result<Self, Mistake> {
        Ok(Self { secrets, classes: classes.iter().map(DataClass::compile).collect::<Result<_, _>>()? })
    }

    pub fn has_class(&self, name: &str) -> bool {
        self.classes.iter().any(|class| *class.name == *name)
    }

    pub fn has_classes(&self) -> bool {
        !self.classes.is_empty()
    }

    /// Whether it holds a configured secret or a data class.
    pub fn is_confidential(&self, text: &[u8]) -> bool {
        let (mut findings, nobody) = (
            Findings::default(),
            Recipient { endpoint: None, server: None, providers: &|_| true, is_model: true },
        );
        self.scan(text, false, nobody, &mut findings);
        findings.is_confidential()
    }

    /// Adds what is in `text`, and in whatever it encodes. `is_login` is for a header that signs in.
    pub fn scan(&self, text: &[u8], is_login: bool, to: Recipient<'_>, findings: &mut Findings) {
        if text.len() < 8 && self.classes.is_empty() {
            return;
        }
        layers::peel(text, &mut |layer, encodings| {
            let mut has_found = false;
            if let Some(name) = self.secrets.stray_configured(layer, to, &mut findings.holds_secret) {
                (findings.secret, has_found) = (Some(name), true);
            } else if let Some(name) = secrets::stray_shape(layer, to) {
                *(if is_login { &mut findings.foreign_login } else { &mut findings.secret }) =
                    Some(name.into());
                has_found = true;
            }
            for class in self.classes.iter().filter(|class| class.is_in(layer)) {
                (findings.is_sensitive, has_found) = (true, true);
                if !class.may_go(to) {
                    findings.barred_class = Some(Arc::clone(&class.name));
                }
            }
            findings.is_nested |= encodings > 1 || (has_found && encodings > 0 && !is_login);
            findings.has_hidden_characters |= encodings == 0 && injection::has_hidden_characters(layer);
        });
    }
}
