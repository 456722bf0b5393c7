//! The search index: a row for each call. It is derived from the streams, so it can be deleted, and
//! is rebuilt whenever it does not fit them.

use std::collections::HashMap;
use std::fmt::Write;
use std::fs;
use std::time::Duration;

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use uuid::Uuid;
use veda_ledger::Lines;

use super::span::Span;
use super::{CallRecord, Review};
use crate::home::Home;
use crate::records::event;
use crate::store::connect_sqlite;
use crate::terminal;

impl Review {
    pub(super) fn unrefreshed(home: &Home) -> Result<Self> {
        let _creating = home.lock()?;
        let index = connect(home).or_else(|_| {
            for suffix in ["", "-wal", "-shm"] {
                let _ = fs::remove_file(home.join(&format!("{FILE}{suffix}")));
            }
            connect(home)
        })?;
        Ok(Self { home: home.clone(), index })
    }

    pub(crate) fn refresh(&mut self) -> Result<()> {
        if self.offsets()?.iter().any(|(stream, offset)| self.size(stream) < *offset) {
            self.index.execute_batch(
                "BEGIN IMMEDIATE; DELETE FROM calls; DELETE FROM runs; DELETE FROM verifications; DELETE FROM streams; COMMIT",
            )?;
        }
        self.catch_up(&self.home.ledger().streams()?)
    }

    pub(super) fn catch_up(&mut self, streams: &[String]) -> Result<()> {
        let offsets = self.offsets()?;
        let behind = |stream: &String| {
            self.size(stream).saturating_sub(offsets.get(stream).copied().unwrap_or_default())
        };
        let backlog: Vec<_> =
            streams.iter().map(|stream| (stream, behind(stream))).filter(|(_, bytes)| *bytes > 0).collect();
        let progress = terminal::progress("indexing", backlog.iter().map(|(_, bytes)| bytes).sum());
        for (stream, _) in backlog {
            loop {
                // The offset is read inside the transaction, so two readers never index the same line.
                let transaction = self.index.transaction_with_behavior(TransactionBehavior::Immediate)?;
                let bytes = index_batch(&transaction, &self.home, stream)?;
                transaction.commit()?;
                progress.inc(bytes);
                if bytes < BATCH_BYTES {
                    break;
                }
            }
        }
        Ok(())
    }

    fn offsets(&self) -> Result<HashMap<String, u64>> {
        let mut statement = self.index.prepare_cached("SELECT name, offset FROM streams")?;
        Ok(statement
            .query_map([], |row| Ok((row.get(0)?, row.get::<_, i64>(1)?.unsigned_abs())))?
            .collect::<Result<_, _>>()?)
    }

    fn size(&self, stream: &str) -> u64 {
        fs::metadata(self.home.ledger().spans(stream)).map_or(0, |found| found.len())
    }
}

fn connect(home: &Home) -> Result<Connection> {
    let index = connect_sqlite(&home.join(FILE))?;
    index.busy_timeout(Duration::from_secs(600))?;
    index.execute_batch(
        "PRAGMA synchronous = NORMAL; PRAGMA cache_size = -65536; PRAGMA mmap_size = 1073741824",
    )?;
    match index.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? {
        0 => index
            .execute_batch(&format!("BEGIN IMMEDIATE; {SCHEMA}; PRAGMA user_version = {VERSION}; COMMIT"))?,
        version => anyhow::ensure!(version == VERSION, "another release made the index"),
    }
    Ok(index)
}

/// Returns how many bytes of the stream it took in.
fn index_batch(transaction: &Transaction<'_>, home: &Home, stream: &str) -> Result<u64> {
    let known = transaction
        .query_row("SELECT number, offset FROM streams WHERE name = ?1", [stream], |row| {
            Ok((row.get(0)?, row.get(1)?))
        })
        .optional()?;
    let (number, start): (i64, i64) = match known {
        Some(known) => known,
        None => (
            transaction.query_row(
                "INSERT INTO streams (name, offset) VALUES (?1, 0) RETURNING number",
                [stream],
                |row| row.get(0),
            )?,
            0,
        ),
    };
    let start = start.unsigned_abs();
    let mut lines = Lines::open(&home.ledger().spans(stream), start)?;
    let (mut order, mut calls) = (Vec::new(), foldhash::HashMap::<Uuid, CallRecord>::default());
    loop {
        let offset = lines.offset();
        let Some(line) = (offset - start < BATCH_BYTES).then(|| lines.next_whole()).transpose()?.flatten()
        else {
            break;
        };
        // `ledger verify` reports a damaged line. Here it must not hide the others.
        let Ok(span) = serde_json::from_slice::<Span<'_>>(line) else { continue };
        match span.step_id {
            Some(id) => {
                let call = calls.entry(id).or_insert_with(|| {
                    order.push(id);
                    CallRecord::default()
                });
                write!(call.spans, "{number}:{offset} ")?;
                if span.event_type == event::CONTRACT_VERIFIED {
                    transaction.execute(
                        "INSERT INTO verifications VALUES (?1, ?2, ?3)",
                        (id.as_bytes(), span.workflow_id, span.timestamp),
                    )?;
                }
                call.absorb(span);
            }
            None if span.event_type == event::RUN_STARTED => {
                transaction.execute(
                    "INSERT OR IGNORE INTO runs (id, agent, time) VALUES (?1, ?2, ?3)",
                    (span.workflow_id, &span.agent_name, span.timestamp),
                )?;
            }
            None => {}
        }
    }
    let mut upsert = transaction.prepare_cached(UPSERT)?;
    for (id, call) in order.iter().filter_map(|id| Some((id, calls.get(id)?))) {
        let [time, run, agent, target, operation, effect, decision, phase] = [
            &call.time,
            &call.run,
            &call.agent,
            &call.target,
            &call.operation,
            &call.effect,
            &call.decision,
            &call.phase,
        ]
        .map(|text| (!call.decision.is_empty()).then_some(text));
        let CallRecord {
            task,
            code,
            rule,
            outcome,
            status,
            verdict,
            confidence,
            parent,
            spans,
            verified_at,
            ..
        } = call;
        upsert.execute(params![
            id.as_bytes(),
            time,
            run,
            agent,
            task,
            target,
            operation,
            effect,
            decision,
            code,
            rule,
            outcome,
            status,
            verdict,
            confidence,
            parent,
            phase,
            spans,
            verified_at
        ])?;
    }
    transaction.execute(
        "UPDATE streams SET offset = ?2 WHERE number = ?1",
        (number, lines.offset().cast_signed()),
    )?;
    Ok(lines.offset() - start)
}

impl CallRecord {
    fn absorb(&mut self, span: Span<'_>) {
        let metadata = span.metadata;
        let keep = |field: &mut Option<String>, found: Option<&str>| {
            *field = found.map(str::to_owned).or(field.take())
        };
        keep(&mut self.code, metadata.code);
        keep(&mut self.outcome, metadata.outcome);
        self.status = metadata.status.or(self.status);
        if metadata.verdict.is_some() {
            self.verified_at = Some(span.timestamp.to_owned());
            (self.verdict, self.confidence) =
                (metadata.verdict.map(str::to_owned), metadata.confidence.map(str::to_owned));
        }
        let (Some(envelope), Some(decision)) = (metadata.handoff, metadata.decision) else { return };
        self.time = span.timestamp.to_owned();
        self.run = span.workflow_id.to_owned();
        self.agent = span.agent_name.into_owned();
        self.task = (envelope.task_id != envelope.nonce).then(|| envelope.task_id.into_owned());
        self.target = envelope.payload.instruction.into_owned();
        self.operation = envelope.payload.context.into_owned();
        self.effect = envelope.payload.data.effect.to_owned();
        self.parent = envelope.payload.data.parent.map(str::to_owned);
        self.phase = envelope.phase.to_owned();
        self.decision = decision.to_owned();
        self.rule = metadata.rule;
    }
}

const FILE: &str = "index.sqlite";
const VERSION: u32 = 1;
const BATCH_BYTES: u64 = 96 << 20;

const SCHEMA: &str = "
CREATE TABLE streams (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, offset INTEGER NOT NULL);
CREATE TABLE runs (id TEXT PRIMARY KEY, agent TEXT NOT NULL, time TEXT NOT NULL);
CREATE TABLE calls (
  position INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, time, run, agent, task, target, operation, effect, decision,
  code, rule, outcome, status, verdict, confidence, parent, phase, spans, verified_at
);
CREATE TABLE verifications (id BLOB NOT NULL, subject TEXT NOT NULL, time TEXT NOT NULL);
CREATE INDEX calls_by_parent ON calls (parent) WHERE parent IS NOT NULL;
CREATE INDEX calls_by_time ON calls (time);
CREATE INDEX calls_by_run ON calls (run, time);
CREATE INDEX calls_by_task ON calls (task, time) WHERE task IS NOT NULL;
CREATE INDEX calls_by_code ON calls (code, time) WHERE code IS NOT NULL;
CREATE INDEX calls_refused ON calls (time) WHERE decision != 'allowed'";

/// A call's spans may be in several streams, which are indexed in any order.
const UPSERT: &str = "
INSERT INTO calls VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19)
ON CONFLICT (id) DO UPDATE SET
  time = coalesce(?2, time), run = coalesce(?3, run), agent = coalesce(?4, agent), task = coalesce(?5, task),
  target = coalesce(?6, target), operation = coalesce(?7, operation), effect = coalesce(?8, effect),
  decision = coalesce(?9, decision), code = coalesce(?10, code), rule = coalesce(?11, rule),
  outcome = coalesce(?12, outcome), status = coalesce(?13, status), verdict = iif(?19 > coalesce(verified_at, ''), ?14, verdict),
  confidence = iif(?19 > coalesce(verified_at, ''), ?15, confidence),
  verified_at = iif(?19 > coalesce(verified_at, ''), ?19, verified_at), parent = coalesce(?16, parent), phase = coalesce(?17, phase),
  spans = spans || ?18";
