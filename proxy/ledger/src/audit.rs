//! Checks that a whole ledger is what was written, and that none of it is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value;
use veda_handoff::{HmacKey, PublicKey, canonical};

use crate::chain::GENESIS;
use crate::walk::{ALTERED, NOT_A_SPAN, OUT_OF_ORDER, Walk, Walked, tampered};
use crate::{Kind, Layout, Note};

/// The keys that a verifier trusts. An auditor has only public ones.
#[derive(Clone, Default)]
pub struct Keyring {
    pub hmac: Vec<HmacKey>,
    pub public: Vec<PublicKey>,
}

impl Keyring {
    /// Adds each key that a trusted one vouches for, and so on back.
    pub fn with_vouched<'a>(mut self, notes: impl Iterator<Item = &'a Note> + Clone) -> Self {
        let notes = notes.filter(|note| note.kind == Kind::Key);
        while let Some(key) = notes
            .clone()
            .filter_map(|note| note.vouched_key(&self.public))
            .find(|key| !self.public.contains(key))
        {
            self.public.push(key);
        }
        self
    }
}

#[derive(Debug, Serialize)]
pub struct StreamReport {
    pub stream: String,
    /// How many lines verified.
    pub records: u64,
    /// How many of those no tree head covers.
    pub unproven: u64,
    /// A process is writing it now.
    pub live: bool,
    #[serde(flatten)]
    pub state: StreamState,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum StreamState {
    Closed,
    /// Being written, or left by a crash.
    Open {
        torn_bytes: u64,
    },
    /// Gone, with a signed tombstone.
    Pruned,
    Tampered(Finding),
    /// In a format that a later release wrote.
    Unreadable {
        format: u32,
    },
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub line: u64,
    pub reason: String,
}

pub struct Audit<'a> {
    pub layout: &'a Layout,
    pub keyring: Keyring,
    /// Those kept elsewhere: in the store, or by the auditor.
    pub notes: Vec<Note>,
    /// Told of each so many bytes.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

impl Audit<'_> {
    /// On every core. A stream is expected if it has a folder or a tree head, or if another follows it.
    pub fn run(mut self) -> io::Result<Vec<StreamReport>> {
        self.notes.extend(self.layout.notes(Kind::Key)?);
        self.keyring = std::mem::take(&mut self.keyring).with_vouched(self.notes.iter());
        let mut by_stream = BTreeMap::<String, Vec<Note>>::new();
        for note in std::mem::take(&mut self.notes).into_iter().filter(|note| note.kind != Kind::Key) {
            by_stream.entry(note.subject.clone()).or_default().push(note);
        }
        let listed = [
            self.layout.streams()?,
            self.layout.subjects(Kind::Head)?,
            self.layout.subjects(Kind::Tombstone)?,
        ];
        listed.into_iter().flatten().for_each(|stream| _ = by_stream.entry(stream).or_default());
        let checked: Vec<_> = by_stream
            .into_par_iter()
            .map(|(stream, notes)| self.check(stream, notes))
            .collect::<io::Result<_>>()?;
        let (mut reports, followed): (Vec<_>, BTreeSet<_>) = checked.into_iter().unzip();
        for stream in followed.into_iter().flatten() {
            match reports
                .binary_search_by(|report| report.stream.cmp(&stream))
                .map(|place| reports.get_mut(place))
            {
                // A stream is followed only once it has a tree head.
                Ok(Some(report))
                    if matches!(report.state, StreamState::Open { .. })
                        && report.unproven == report.records
                        && !report.live =>
                {
                    report.state = tampered(
                        report.records + 1,
                        "its tree head is missing, though a later stream follows it",
                    );
                }
                Ok(_) => {}
                Err(place) => {
                    let state = tampered(1, "the stream is missing, though a later one follows it");
                    reports
                        .insert(place, StreamReport { stream, records: 0, unproven: 0, live: false, state });
                }
            }
        }
        Ok(reports)
    }

    /// Also gives the stream that it follows.
    fn check(&self, stream: String, notes: Vec<Note>) -> io::Result<(StreamReport, Option<String>)> {
        // Read first: a stream that closes during the walk loses its marker.
        let marker = File::open(self.layout.marker(&stream)).ok();
        let live = marker.as_ref().is_some_and(|marker| marker.try_lock_shared().is_err());
        let was_open = marker.map(drop).is_some();
        let (mut heads, mut tombstones): (Vec<_>, Vec<_>) =
            notes.into_iter().partition(|note| note.kind == Kind::Head);
        heads.extend(self.layout.note(Kind::Head, &stream)?);
        let observe = |lines: &[&[u8]]| (self.progress)(lines.iter().map(|line| line.len() as u64 + 1).sum());
        let walk =
            Walk { layout: self.layout, keyring: &self.keyring, checks_seals: true, observe: &observe };
        let Walked { mut state, chain, proven, opening, whole_bytes, .. } = walk.run(&stream, &heads)?;
        let records = chain.tree.size();
        tombstones.extend(self.layout.note(Kind::Tombstone, &stream)?);
        let has_heads = opening.as_ref().is_some_and(|opening| opening.format > 1);
        state = match state {
            _ if opening.is_none() && self.layout.length(&stream) == 0 && !tombstones.is_empty() => {
                self.check_tombstones(&tombstones, &heads)
            }
            // Recovery has just removed one that never had a record.
            StreamState::Open { .. } if records == 0 && !self.layout.folder(&stream).exists() => state,
            StreamState::Open { .. } if !was_open => tampered(
                records + 1,
                "it is missing or incomplete: the stream was closed, but has no closing record",
            ),
            StreamState::Closed if has_heads && !was_open && proven < records => {
                tampered(proven + 1, "the stream is closed, but no tree head covers this line")
            }
            StreamState::Closed if self.layout.length(&stream) != whole_bytes && tombstones.is_empty() => {
                tampered(records, "its archive states another length")
            }
            state => state,
        };
        let follows = opening
            .and_then(|opening| opening.follows)
            .filter(|_| !matches!(state, StreamState::Tampered(_)));
        Ok((StreamReport { stream, records, unproven: records - proven, live, state }, follows))
    }

    fn check_tombstones(&self, tombstones: &[Note], heads: &[Note]) -> StreamState {
        let Some(last) = tombstones.iter().find_map(|note| note.head(&self.keyring.public)) else {
            return tampered(1, "the stream is missing, and its tombstone has no valid signature");
        };
        let mut heads = heads.iter().filter_map(|note| note.head(&self.keyring.public));
        match heads.find(|head| head.size > last.size || (head.size == last.size && head.root != last.root)) {
            Some(head) => tampered(head.size, "the stream's tombstone does not agree with a tree head"),
            None => StreamState::Pruned,
        }
    }
}

/// Checks spans from any implementation, whose members may be in any order.
pub fn verify_spans(spans: &[Value], key: &HmacKey) -> Result<(), Finding> {
    let mut previous = GENESIS;
    for (line, span) in (1..).zip(spans) {
        let found = |reason: &str| Finding { line, reason: reason.into() };
        let text = |name| span.get(name).and_then(Value::as_str).ok_or_else(|| found(NOT_A_SPAN));
        let members = span.as_object().ok_or_else(|| found(NOT_A_SPAN))?;
        if !key.verifies(&[canonical::without(members, &["hmac"]).as_bytes()], text("hmac")?.as_bytes()) {
            return Err(found(ALTERED));
        }
        if text("prev_hmac")? != previous {
            return Err(found(OUT_OF_ORDER));
        }
        previous = text("hmac")?;
    }
    Ok(())
}
