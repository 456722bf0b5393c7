//! One line of a stream: a span in canonical form, with its HMAC added as the last member.

use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use veda_handoff::HmacKey;

/// What a caller says; the chain adds the rest of the span.
pub struct Entry<'a, Metadata> {
    pub agent: &'a str,
    pub run: &'a str,
    pub call: Option<Uuid>,
    pub event: &'a str,
    pub status: Status,
    pub time: &'a str,
    /// Must serialise in canonical form: keys in order, and no null members.
    pub metadata: Metadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Success,
    Failure,
    Blocked,
    Timeout,
}

/// RFC 3339 in UTC, to the microsecond, so that times sort as text.
pub fn timestamp(time: Timestamp) -> String {
    const PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(6));
    PRINTER.timestamp_to_string(&time)
}

/// The end of a chain.
pub(crate) struct Chain {
    key: HmacKey,
    last_hmac: String,
}

impl Chain {
    pub(crate) fn new(key: HmacKey) -> Self {
        Self { key, last_hmac: GENESIS.to_owned() }
    }

    /// Adds one line to `out`. On an error, neither `out` nor the chain has changed.
    pub(crate) fn extend(
        &mut self,
        out: &mut Vec<u8>,
        entry: &Entry<'_, impl Serialize>,
    ) -> serde_json::Result<()> {
        let start = out.len();
        let span = Span {
            agent_name: entry.agent,
            agent_version: env!("CARGO_PKG_VERSION"),
            event_type: entry.event,
            metadata: &entry.metadata,
            prev_hmac: &self.last_hmac,
            span_id: Uuid::new_v4(),
            status: entry.status,
            step_id: entry.call,
            timestamp: entry.time,
            workflow_id: entry.run,
        };
        serde_json::to_writer(&mut *out, &span).inspect_err(|_| out.truncate(start))?;
        let tag = self.key.tag(out.get(start..).unwrap_or_default());
        self.last_hmac.clear();
        self.last_hmac.push_str(const_hex::Buffer::<32>::new().format(&tag));
        out.pop();
        for piece in [HMAC_OPENS, self.last_hmac.as_bytes(), HMAC_CLOSES, b"\n"] {
            out.extend_from_slice(piece);
        }
        Ok(())
    }

    /// Moves past `line` (without its newline) if it is, byte for byte, the next one.
    pub(crate) fn follow<'a>(&mut self, line: &'a [u8]) -> Result<Link<'a>, Break> {
        let (body, tag) = split_hmac(line).ok_or(Break::NotASpan)?;
        if !self.key.verifies(&[body, b"}"], tag) {
            return Err(Break::Altered);
        }
        let link: Link<'_> = serde_json::from_slice(line).map_err(|_| Break::NotASpan)?;
        if link.prev_hmac != self.last_hmac {
            return Err(Break::OutOfOrder);
        }
        link.hmac.clone_into(&mut self.last_hmac);
        Ok(link)
    }
}

/// Whether an unterminated last line can be a write that a crash cut short. It cannot if a whole
/// span has something other than a newline after it.
pub(crate) fn is_torn(fragment: &[u8]) -> bool {
    let mut values = serde_json::Deserializer::from_slice(fragment).into_iter::<Link<'_>>();
    !matches!(values.next(), Some(Ok(_))) || values.byte_offset() == fragment.len()
}

fn split_hmac(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, tag) = line.strip_suffix(HMAC_CLOSES)?.split_last_chunk::<64>()?;
    Some((rest.strip_suffix(HMAC_OPENS)?, tag))
}

/// Fields are in canonical order.
#[derive(Serialize)]
struct Span<'a, Metadata> {
    agent_name: &'a str,
    agent_version: &'static str,
    event_type: &'a str,
    metadata: &'a Metadata,
    prev_hmac: &'a str,
    span_id: Uuid,
    status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    step_id: Option<Uuid>,
    timestamp: &'a str,
    workflow_id: &'a str,
}

#[derive(Deserialize)]
pub(crate) struct Link<'a> {
    pub(crate) event_type: &'a str,
    prev_hmac: &'a str,
    hmac: &'a str,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Break {
    #[error("it is not a span")]
    NotASpan,
    #[error("its HMAC does not match its content")]
    Altered,
    #[error("it does not follow the line before it: a line was removed, added or moved")]
    OutOfOrder,
}

/// The metadata of a stream's first record.
#[derive(Serialize, Deserialize)]
pub(crate) struct Opening {
    pub(crate) format: u32,
    pub(crate) hmac_key_id: String,
    pub(crate) public_key: String,
    pub(crate) stream: String,
}

/// The metadata of a stream's last record.
#[derive(Serialize)]
pub(crate) struct Closing {
    pub(crate) records: u64,
    /// Present when another process closed the stream after a crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) torn_bytes: Option<u64>,
}

impl<'a, Metadata> Entry<'a, Metadata> {
    /// A record about the stream itself.
    pub(crate) fn housekeeping(event: &'a str, stream: &'a str, time: &'a str, metadata: Metadata) -> Self {
        Self { agent: "veda", run: stream, call: None, event, status: Status::Success, time, metadata }
    }
}

pub(crate) const GENESIS: &str = "GENESIS";
pub(crate) const OPENED: &str = "STREAM_OPENED";
pub(crate) const CLOSED: &str = "STREAM_CLOSED";
const HMAC_OPENS: &[u8] = b",\"hmac\":\"";
const HMAC_CLOSES: &[u8] = b"\"}";
