//! Checks the whole ledger: every line's HMAC, the chain, and both seals of every envelope.

use anyhow::Result;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;
use veda_handoff::{HmacKey, PublicKey};
use veda_ledger::{StreamReport, verify_stream};

use crate::home::Home;
use crate::terminal;

pub(crate) fn ledger(home: &Home, key: &HmacKey) -> Result<Vec<StreamReport>> {
    let layout = home.ledger();
    let streams = layout.streams()?;
    let bytes = streams
        .iter()
        .filter_map(|stream| std::fs::metadata(layout.spans(stream)).ok())
        .map(|found| found.len())
        .sum();
    let progress = terminal::progress("verifying", bytes);
    let check = |line: &[u8], public_key: &PublicKey| {
        progress.inc(line.len() as u64 + 1);
        check_seals(line, public_key, key)
    };
    Ok(streams
        .par_iter()
        .map(|stream| verify_stream(&layout, stream, key, check))
        .collect::<Result<_, _>>()?)
}

/// The proxy's envelopes are stored in canonical form, so the sealed bytes are the stored ones
/// without the two seals.
fn check_seals(line: &[u8], public_key: &PublicKey, key: &HmacKey) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Span<'a> {
        #[serde(borrow)]
        metadata: Metadata<'a>,
    }
    #[derive(Deserialize)]
    struct Metadata<'a> {
        #[serde(borrow)]
        handoff: Option<&'a RawValue>,
    }
    #[derive(Deserialize)]
    struct Seals<'a> {
        hmac: &'a str,
        signature: &'a str,
    }
    let span: Span<'_> = serde_json::from_slice(line).map_err(|error| error.to_string())?;
    let Some(envelope) = span.metadata.handoff.map(RawValue::get) else { return Ok(()) };
    let Seals { hmac, signature } =
        serde_json::from_str(envelope).map_err(|_| "its envelope is not sealed")?;
    let sealed = envelope.replacen(&format!(r#","hmac":"{hmac}""#), "", 1).replacen(
        &format!(r#","signature":"{signature}""#),
        "",
        1,
    );
    match (
        public_key.verifies(sealed.as_bytes(), signature),
        key.verifies(&[sealed.as_bytes()], hmac.as_bytes()),
    ) {
        (true, true) => Ok(()),
        (false, _) => Err("its envelope's signature is not valid".into()),
        (_, false) => Err("its envelope's HMAC is not valid".into()),
    }
}
