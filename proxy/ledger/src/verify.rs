//! Checking that a stream is what was written.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use veda_handoff::{HmacKey, PublicKey, canonical};

use crate::chain::{Break, CLOSED, Chain, GENESIS, OPENED, Opening, is_torn};
use crate::{FORMAT, Layout, Line, Lines};

#[derive(Debug, Serialize)]
pub struct StreamReport {
    pub stream: String,
    /// How many lines verified.
    pub records: u64,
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
    Tampered(Finding),
    /// Authentic, but in a format that a later release wrote.
    Unreadable {
        format: u32,
    },
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub line: u64,
    pub reason: String,
}

/// Checks every byte of a stream. `inspect` sees each line whose HMAC is good, with the stream's
/// public key, and may object to it.
pub fn verify_stream(
    layout: &Layout,
    stream: &str,
    key: &HmacKey,
    mut inspect: impl FnMut(&[u8], &PublicKey) -> Result<(), String>,
) -> io::Result<StreamReport> {
    // Read first: a stream that closes during the walk loses its marker.
    let was_open = layout.marker(stream).exists();
    let mut report = walk(layout, stream, key, &mut inspect)?.report;
    if matches!(report.state, StreamState::Open { .. }) && !was_open {
        let reason = "it is missing or incomplete: the stream was closed, but has no closing record".into();
        report.state = StreamState::Tampered(Finding { line: report.records + 1, reason });
    }
    Ok(report)
}

/// Checks spans from any implementation, whose members may be in any order.
pub fn verify_spans(spans: &[Value], key: &HmacKey) -> Result<(), Finding> {
    let mut previous = GENESIS;
    for (line, span) in (1..).zip(spans) {
        let found = |fault: Break| Finding { line, reason: fault.to_string() };
        let text = |name| span.get(name).and_then(Value::as_str).ok_or_else(|| found(Break::NotASpan));
        let members = span.as_object().ok_or_else(|| found(Break::NotASpan))?;
        if !key.verifies(&[canonical::without(members, &["hmac"]).as_bytes()], text("hmac")?.as_bytes()) {
            return Err(found(Break::Altered));
        }
        if text("prev_hmac")? != previous {
            return Err(found(Break::OutOfOrder));
        }
        previous = text("hmac")?;
    }
    Ok(())
}

pub(crate) struct Walked {
    pub(crate) report: StreamReport,
    pub(crate) chain: Chain,
    pub(crate) whole_bytes: u64,
}

type Inspect<'a> = dyn FnMut(&[u8], &PublicKey) -> Result<(), String> + 'a;

pub(crate) fn walk(
    layout: &Layout,
    stream: &str,
    key: &HmacKey,
    inspect: &mut Inspect<'_>,
) -> io::Result<Walked> {
    let mut lines = Lines::open(&layout.spans(stream), 0)?;
    let mut chain = Chain::new(key.clone());
    let mut public_key = None;
    let mut records = 0;
    let mut is_closed = false;
    let state = loop {
        let tampered = |reason: String| StreamState::Tampered(Finding { line: records + 1, reason });
        let line = match lines.read()? {
            None if is_closed => break StreamState::Closed,
            None => break StreamState::Open { torn_bytes: 0 },
            Some(_) if is_closed => break tampered("it comes after the closing record".into()),
            Some(Line::Fragment(bytes)) if is_torn(bytes) => {
                break StreamState::Open { torn_bytes: bytes.len() as u64 };
            }
            Some(Line::Fragment(_)) => break tampered("its line end was changed".into()),
            Some(Line::Whole(line)) => line,
        };
        let link = match chain.follow(line) {
            Ok(link) => link,
            Err(fault) => break tampered(explain(fault, line, key)),
        };
        is_closed = link.event_type == CLOSED;
        match &public_key {
            Some(public_key) => {
                if let Err(reason) = inspect(line, public_key) {
                    break tampered(reason);
                }
            }
            None => match opening(line)
                .filter(|opening| link.event_type == OPENED && opening.stream == stream)
            {
                Some(Opening { format, .. }) if format > FORMAT => break StreamState::Unreadable { format },
                found => match found.and_then(|opening| PublicKey::from_pem(&opening.public_key).ok()) {
                    Some(found) => public_key = Some(found),
                    None => break tampered("it is not this stream's opening record".into()),
                },
            },
        }
        records += 1;
    };
    Ok(Walked {
        report: StreamReport { stream: stream.to_owned(), records, state },
        chain,
        whole_bytes: lines.offset(),
    })
}

fn opening(line: &[u8]) -> Option<Opening> {
    #[derive(Deserialize)]
    struct First {
        metadata: Opening,
    }
    serde_json::from_slice::<First>(line).ok().map(|first| first.metadata)
}

/// The likeliest cause of a bad first line is the wrong key, so say so.
fn explain(fault: Break, line: &[u8], key: &HmacKey) -> String {
    match opening(line) {
        Some(opening) if opening.hmac_key_id != key.id() => {
            format!("{fault}; it names another HMAC key, so check VEDA_HMAC_KEY")
        }
        _ => fault.to_string(),
    }
}
