//! Signed notes (c2sp.org/signed-note), and the three things that the ledger says with them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use veda_handoff::{PublicKey, Sealer};

use crate::tree::Hash;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Head,
    /// A stream was pruned.
    Tombstone,
    /// A key vouches for the one before it.
    Key,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub kind: Kind,
    /// The stream that it is about, or a name for the key.
    pub subject: String,
    /// With its signatures.
    pub text: String,
}

/// In the form of c2sp.org/tlog-checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeHead {
    pub stream: String,
    pub size: u64,
    pub root: Hash,
}

impl Note {
    /// The notes in a file of them, one after another. Nothing, unless all of it is notes.
    pub fn parse_all(file: &str) -> Option<Vec<Self>> {
        let mut lines = file.trim_start_matches('\u{feff}').lines().peekable();
        let mut notes = Vec::new();
        loop {
            while lines.next_if(|line| line.trim().is_empty()).is_some() {}
            let Some(origin) = lines.peek() else { return Some(notes) };
            let (kind, subject) =
                Kind::ALL.into_iter().find_map(|kind| Some((kind, origin.strip_prefix(kind.origin())?)))?;
            let body: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let signatures: Vec<_> =
                std::iter::from_fn(|| lines.next_if(|line| line.starts_with(DASH))).collect();
            notes.push(Self {
                kind,
                subject: subject.into(),
                text: format!("{}\n\n{}\n", body.join("\n"), signatures.join("\n")),
            });
        }
    }

    fn sign(kind: Kind, subject: &str, lines: &[&str], sealer: &Sealer) -> Self {
        let origin = format!("{}{subject}", kind.origin());
        let body: String = [origin.as_str()]
            .iter()
            .chain(lines)
            .map(|line| line.replace(char::is_control, " ") + "\n")
            .collect();
        let signature = [&key_id(&origin, sealer.public_key())[..], &sealer.sign(body.as_bytes())].concat();
        Self {
            kind,
            subject: subject.into(),
            text: format!("{body}\n{DASH}{origin} {}\n", BASE64_STANDARD.encode(signature)),
        }
    }

    /// The lines after the origin, if one of `keys` signed them, and no signature of theirs is bad.
    fn open<'a>(&'a self, keys: &[PublicKey]) -> Option<impl Iterator<Item = &'a str> + use<'a>> {
        let (body, signatures) = self.text.split_at_checked(self.text.rfind("\n\n")? + 1)?;
        let mut lines = body.lines();
        let origin =
            lines.next().filter(|origin| origin.strip_prefix(self.kind.origin()) == Some(&self.subject))?;
        let mut verdicts = Vec::new();
        for line in signatures.lines().skip(1).take(MAX_SIGNATURES) {
            let (name, encoded) = line.strip_prefix(DASH)?.split_once(' ')?;
            let decoded = BASE64_STANDARD.decode(encoded).ok()?;
            let (id, signature) = decoded.split_first_chunk()?;
            let known = keys.iter().find(|key| name == origin && key_id(name, key) == *id);
            verdicts.extend(known.map(|key| key.verifies_raw(body.as_bytes(), signature)));
        }
        (!verdicts.is_empty() && !verdicts.contains(&false)).then_some(lines)
    }

    /// The size that it states, whoever signed it.
    pub fn size(&self) -> u64 {
        self.text.lines().nth(1).and_then(|size| size.parse().ok()).unwrap_or_default()
    }

    /// For a tombstone, the last head that its stream had.
    pub fn head(&self, keys: &[PublicKey]) -> Option<TreeHead> {
        let mut lines = self.open(keys)?;
        let size = lines.next()?.parse().ok()?;
        let root = BASE64_STANDARD.decode(lines.next()?).ok()?.try_into().ok()?;
        Some(TreeHead { stream: self.subject.clone(), size, root })
    }

    /// Says that `retired` was the home's key before `sealer`'s.
    pub fn vouch_for(retired: &PublicKey, sealer: &Sealer) -> Self {
        let name = const_hex::encode(key_id("", retired));
        Self::sign(Kind::Key, &name, &[&BASE64_STANDARD.encode(retired.as_bytes())], sealer)
    }

    pub(crate) fn vouched_key(&self, keys: &[PublicKey]) -> Option<PublicKey> {
        PublicKey::from_bytes(&BASE64_STANDARD.decode(self.open(keys)?.next()?).ok()?).ok()
    }
}

impl TreeHead {
    pub(crate) fn sign(&self, sealer: &Sealer) -> Note {
        Note::sign(
            Kind::Head,
            &self.stream,
            &[&self.size.to_string(), &BASE64_STANDARD.encode(self.root)],
            sealer,
        )
    }

    pub(crate) fn tombstone(&self, time: &str, by: &str, sealer: &Sealer) -> Note {
        let lines = [
            &self.size.to_string(),
            &BASE64_STANDARD.encode(self.root),
            &format!("pruned at {time} by {by}"),
        ];
        Note::sign(Kind::Tombstone, &self.stream, &lines.map(String::as_str), sealer)
    }
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Head, Self::Tombstone, Self::Key];

    /// No one of these starts with another, so no note can pass for one of another kind.
    fn origin(self) -> &'static str {
        match self {
            Self::Head => "veda/stream/",
            Self::Tombstone => "veda/tombstone/",
            Self::Key => "veda/retired-key/",
        }
    }
}

fn key_id(name: &str, key: &PublicKey) -> [u8; 4] {
    let [a, b, c, d, ..]: Hash =
        Sha256::new_with_prefix(name).chain_update(b"\n\x01").chain_update(key.as_bytes()).finalize().into();
    [a, b, c, d]
}

const DASH: &str = "\u{2014} ";
const MAX_SIGNATURES: usize = 100;
