use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use serde_json::{Value, json};
use veda_handoff::HmacKey;
use veda_ledger::{Lines, StreamReport, StreamState, verify_spans};

use super::{Format, Places, exit};
use crate::environment::{Environment, usage};
use crate::home::Home;
use crate::keys::Keys;
use crate::review;
use crate::terminal::{count, say_json};

/// Proves and ships the records
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  veda ledger verify")]
pub(super) enum Ledger {
    /// Checks every line, link and seal; names the first bad line of each stream
    #[command(after_help = "Example:\n  veda ledger verify")]
    Verify {
        /// Check these spans instead: JSON lines, or JSON with a `spans` list, from any implementation
        file: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Prints the spans as JSON lines, one stream after another
    #[command(after_help = "Example:\n  veda ledger export > spans.jsonl")]
    Export {
        #[command(flatten)]
        format: Format,
    },
}

impl Ledger {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let home = places.home()?;
        let Self::Verify { file, format } = self else { return export(&home) };
        let keys = Keys::open(&home, &Environment::read()?)?;
        let reports = match &file {
            Some(file) => verify_file(file, keys.sealer.hmac_key())?,
            None => review::verify::ledger(&home, keys.sealer.hmac_key())?,
        };
        let is_intact = reports
            .iter()
            .all(|report| matches!(report.state, StreamState::Closed | StreamState::Open { .. }));
        let records: u64 = reports.iter().map(|report| report.records).sum();
        if format.json {
            say_json(&json!({ "valid": is_intact, "records": records, "streams": reports }))?;
            return exit(is_intact);
        }
        for StreamReport { stream, state, .. } in &reports {
            let path = file.clone().unwrap_or_else(|| home.ledger().spans(stream));
            match state {
                StreamState::Tampered(finding) => say!(
                    "TAMPERED  {}:{}: line {1} does not verify: {}",
                    path.display(),
                    finding.line,
                    finding.reason
                )?,
                StreamState::Unreadable { format } => {
                    say!("UNREADABLE  {}: a later release wrote it, in format {format}", path.display())?
                }
                StreamState::Open { torn_bytes: 0 } => {
                    say!("open  {stream}: still being written, or left by a crash")?
                }
                StreamState::Open { torn_bytes } => {
                    say!("open  {stream}: ends in {torn_bytes} bytes of an unfinished record")?
                }
                StreamState::Closed => {}
            }
        }
        say!(
            "{}: {} verified in {}",
            if is_intact { "intact" } else { "NOT INTACT" },
            count(records, "record"),
            count(reports.len(), "stream")
        )?;
        exit(is_intact)
    }
}

/// A file may hold several chains, as an export does.
fn verify_file(file: &Path, key: &HmacKey) -> Result<Vec<StreamReport>> {
    let bytes = super::handoff::read_input(Some(file), 1 << 30)?;
    let documents = match veda_handoff::json::parse(&bytes) {
        Ok(Value::Array(spans)) => spans,
        Ok(whole) => whole.get("spans").and_then(Value::as_array).cloned().unwrap_or_else(|| vec![whole]),
        Err(_) => bytes
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.trim_ascii().is_empty())
            .map(|line| veda_handoff::json::parse(line).unwrap_or_default())
            .collect(),
    };
    anyhow::ensure!(!documents.is_empty(), usage!("{} holds no spans", file.display()));
    let mut earlier = 0;
    let chains = documents
        .chunk_by(|_, next| next.get("prev_hmac").is_none_or(|previous| previous != "GENESIS"))
        .map(|spans| {
            let (records, state) = match verify_spans(spans, key) {
                Ok(()) => (spans.len() as u64, StreamState::Closed),
                Err(finding) => (
                    finding.line - 1,
                    StreamState::Tampered(veda_ledger::Finding { line: earlier + finding.line, ..finding }),
                ),
            };
            earlier += spans.len() as u64;
            StreamReport { stream: file.display().to_string(), records, state }
        });
    Ok(chains.collect())
}

fn export(home: &Home) -> Result<ExitCode> {
    let (layout, mut out) = (home.ledger(), BufWriter::with_capacity(1 << 16, io::stdout().lock()));
    for stream in layout.streams()? {
        let mut lines = Lines::open(&layout.spans(&stream), 0)?;
        while let Some(line) = lines.next_whole()? {
            out.write_all(line)?;
            out.write_all(b"\n")?;
        }
    }
    out.flush()?;
    exit(true)
}
