//! The ledger's spans, for other systems. Only the chain is exported: never arguments or evidence.

pub(crate) mod otlp;
mod rows;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use veda_ledger::Layout;

use crate::review::span::Span;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    /// The spans' exact lines
    #[default]
    #[value(alias = "json")]
    Jsonl,
    /// OCSF API Activity events, one a line
    Ocsf,
    /// Safe to open in a spreadsheet
    Csv,
    /// OpenTelemetry traces, as OTLP/JSON
    Otlp,
}

/// How far each stream has been exported.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) format: u32,
    pub(crate) offsets: BTreeMap<String, u64>,
}

impl Default for Cursor {
    fn default() -> Self {
        Self { format: 1, offsets: BTreeMap::new() }
    }
}

impl Cursor {
    /// The offset of a stream that will have no more.
    pub(crate) const FINISHED: u64 = u64::MAX;
    /// The next stretch of `stream` in `format`, and where it ends; nothing, if there is no more. The
    /// caller moves the cursor once the stretch is delivered, so a crash can repeat a span but not lose one.
    pub(crate) fn next(
        &self,
        layout: &Layout,
        stream: &str,
        format: Format,
    ) -> Result<Option<(Vec<u8>, u64)>> {
        let (start, length) = (self.offsets.get(stream).copied().unwrap_or_default(), layout.length(stream));
        if start == length || start == Self::FINISHED {
            return Ok(None);
        }
        // A power cut has taken lines that were exported before they were synced.
        let start = if start > length { 0 } else { start };
        let (mut lines, mut out, mut traces) = (layout.lines(stream, start)?, Vec::new(), Vec::new());
        while lines.offset() - start < STRETCH_BYTES
            && let Some(line) = lines.next_whole()?
        {
            let span = (format != Format::Jsonl).then(|| serde_json::from_slice::<Span<'_>>(line));
            match (format, span) {
                (_, Some(Err(error))) => {
                    tell!("veda: a damaged line of {stream} is left out ({error}); see `veda ledger verify`")
                }
                (Format::Ocsf, Some(Ok(span))) => writeln!(out, "{}", rows::ocsf(&span))?,
                (Format::Csv, Some(Ok(span))) => rows::write_csv(&mut out, &span)?,
                (_, Some(Ok(span))) => traces.extend(otlp::span(&span)),
                (_, None) => out.extend(line.iter().chain(b"\n")),
            }
        }
        if !traces.is_empty() {
            out = format!("{}\n", otlp::request(traces)).into();
        }
        Ok((lines.offset() > start).then_some((out, lines.offset())))
    }
}

pub(crate) use self::rows::csv_heading;

const STRETCH_BYTES: u64 = 2 << 20;
