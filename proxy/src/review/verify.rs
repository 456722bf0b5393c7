//! Verifies a ledger, a bundle or a file of spans.

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use veda_handoff::HmacKey;
use veda_ledger::bundle::{Bundle, has_valid_hmac};
use veda_ledger::{Audit, Finding, Keyring, Layout, Note, StreamReport, StreamState, verify_spans};

use crate::environment::usage;
use crate::terminal;

#[derive(Serialize)]
pub(crate) struct Verification {
    pub(crate) valid: bool,
    pub(crate) status: Standing,
    pub(crate) records: u64,
    pub(crate) unproven: u64,
    pub(crate) streams: Vec<StreamReport>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Standing {
    Intact,
    /// Intact so far, with a stream that is still open or that crashed.
    Open,
    /// Nothing is wrong in it, but nothing that the verifier trusts vouches for all of it.
    Unproven,
    Tampered,
}

impl Verification {
    /// With `has_secret`, an HMAC vouches for what no tree head covers.
    fn new(streams: Vec<StreamReport>, has_secret: bool) -> Self {
        let standing = |report: &StreamReport| match report.state {
            StreamState::Closed if report.unproven > 0 && !has_secret && !report.live => Standing::Unproven,
            StreamState::Closed | StreamState::Pruned => Standing::Intact,
            StreamState::Open { .. } => Standing::Open,
            StreamState::Tampered(_) | StreamState::Unreadable { .. } => Standing::Tampered,
        };
        let status = streams.iter().map(standing).max().unwrap_or(Standing::Intact);
        let (records, unproven) = (
            streams.iter().map(|report| report.records).sum(),
            streams.iter().map(|report| report.unproven).sum(),
        );
        Self { valid: status <= Standing::Open, status, records, unproven, streams }
    }
}

pub(crate) fn ledger(layout: &Layout, keyring: Keyring, notes: Vec<Note>) -> Result<Verification> {
    let progress =
        terminal::progress("verifying", layout.streams()?.iter().map(|stream| layout.length(stream)).sum());
    let has_secret = !keyring.hmac.is_empty();
    Ok(Verification::new(
        Audit { layout, keyring, notes, progress: &|bytes| progress.inc(bytes) }.run()?,
        has_secret,
    ))
}

/// Unless the keyring `is_pinned`, it is only this home's, and another's bundle is unproven, not false.
pub(crate) fn file(name: &str, bytes: &[u8], keyring: &Keyring, is_pinned: bool) -> Result<Verification> {
    let whole = serde_json::from_slice::<Value>(bytes);
    if whole.is_ok()
        && let Err(error) = veda_handoff::json::parse(bytes)
        && !veda_handoff::json::is_too_large(&error)
    {
        return Ok(Verification::new(
            vec![report(name, 0, Err(Finding { line: error.line() as u64, reason: error.to_string() }))],
            true,
        ));
    }
    if let Some(whole) = whole.as_ref().ok().filter(|whole| whole.get("veda_bundle").is_some()) {
        return bundle(name, whole, keyring, is_pinned);
    }
    let spans = match &whole {
        Ok(Value::Array(spans)) => spans.clone(),
        Ok(whole) => {
            whole.get("spans").and_then(Value::as_array).cloned().unwrap_or_else(|| vec![whole.clone()])
        }
        Err(_) => {
            let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
            lines.map(|line| veda_handoff::json::parse(line).unwrap_or_default()).collect()
        }
    };
    anyhow::ensure!(!spans.is_empty(), usage!("{name} holds no spans"));
    anyhow::ensure!(
        !keyring.hmac.is_empty(),
        usage!("{name} is no bundle, so it has no tree heads: it needs the HMAC key")
    );
    let mut reports = chains(name, &spans, &keyring.hmac);
    let is_altered = |whole: &Value| !keyring.hmac.iter().any(|key| has_valid_hmac(whole, key));
    if whole.as_ref().is_ok_and(is_altered) {
        reports.push(report(
            name,
            0,
            Err(Finding { line: 1, reason: "its `bundle_hmac` does not match".into() }),
        ));
    }
    Ok(Verification::new(reports, true))
}

/// A file may hold several chains, as an export does.
fn chains(name: &str, spans: &[Value], keys: &[HmacKey]) -> Vec<StreamReport> {
    let mut earlier = 0;
    let chains = spans.chunk_by(|_, next| next.get("prev_hmac").is_none_or(|previous| previous != "GENESIS"));
    let check = |spans: &[Value]| {
        let faults = keys.iter().map(|key| verify_spans(spans, key).err()).collect::<Option<Vec<_>>>();
        let furthest = faults.into_iter().flatten().max_by_key(|finding| finding.line);
        let records = furthest.as_ref().map_or(spans.len() as u64, |finding| finding.line - 1);
        let found =
            furthest.map_or(Ok(()), |finding| Err(Finding { line: earlier + finding.line, ..finding }));
        earlier += spans.len() as u64;
        let is = |span: Option<&Value>, event: &str| {
            span.and_then(|span| span.get("event_type")).is_some_and(|found| found == event)
        };
        let is_cut =
            found.is_ok() && is(spans.first(), veda_ledger::OPENED) && !is(spans.last(), veda_ledger::CLOSED);
        let report = report(name, records, found);
        if is_cut { StreamReport { state: StreamState::Open { torn_bytes: 0 }, ..report } } else { report }
    };
    chains.map(check).collect()
}

fn bundle(name: &str, whole: &Value, keyring: &Keyring, is_pinned: bool) -> Result<Verification> {
    let fault = |reason: String| report(name, 0, Err(Finding { line: 1, reason }));
    let bundle = match <Bundle as serde::Deserialize>::deserialize(whole) {
        Ok(bundle) if bundle.veda_bundle == Bundle::FORMAT => bundle,
        Ok(_) => return Err(usage!("a later release wrote {name}")),
        Err(error) => {
            return Ok(Verification::new(vec![fault(format!("it is not a whole bundle: {error}"))], false));
        }
    };
    let keys = bundle.keys();
    let mut reports: Vec<_> = bundle
        .streams
        .iter()
        .map(|excerpt| report(&excerpt.stream, excerpt.records.len() as u64, excerpt.verify(&keys)))
        .collect();
    let is_trusted = keys.first().is_some_and(|signer| keyring.public.contains(signer));
    reports.extend(
        (!bundle.is_signed()).then(|| fault("the bundle's signature does not match its content".into())),
    );
    if !is_trusted && is_pinned {
        reports.push(fault("the bundle was not signed with a key that was given".into()));
    } else if !is_trusted {
        reports.iter_mut().for_each(|report| report.unproven = report.records);
    }
    Ok(Verification::new(reports, false))
}

fn report(stream: &str, records: u64, found: Result<(), Finding>) -> StreamReport {
    let state = found.map_or_else(StreamState::Tampered, |()| StreamState::Closed);
    StreamReport { stream: stream.into(), records, unproven: 0, live: false, state }
}
