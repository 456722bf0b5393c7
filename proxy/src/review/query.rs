//! Calls, runs and groups, from the index; spans and details, from the files that it points into.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rusqlite::types::Value as Cell;
use rusqlite::{OptionalExtension, Row, params_from_iter};
use serde::Serialize;
use serde_json::Value;
use uuid::Uuid;
use veda_ledger::Lines;
use veda_verifiers::{Evidence, Judgement};

use super::{CallRecord, Review};
use crate::environment::usage;
use crate::records::{Detail, Subject};

#[derive(Clone, Default)]
pub(crate) struct Filter {
    pub(crate) subject: Option<Subject>,
    pub(crate) agent: Option<String>,
    pub(crate) code: Option<String>,
    pub(crate) since: Option<Timestamp>,
    /// Only calls that were not simply allowed.
    pub(crate) is_refused: bool,
    pub(crate) is_write: bool,
    /// Only calls indexed after this position, in that order.
    pub(crate) after: Option<i64>,
    /// Only the newest so many.
    pub(crate) last: Option<u32>,
}

impl From<Subject> for Filter {
    fn from(subject: Subject) -> Self {
        Self { subject: Some(subject), ..Self::default() }
    }
}

/// Calls that are alike.
#[derive(Serialize)]
pub(crate) struct Group {
    pub(crate) calls: u32,
    pub(crate) first: String,
    pub(crate) last: String,
    /// The newest of them.
    pub(crate) example: CallRecord,
}

#[derive(Serialize)]
pub(crate) struct CallDetail {
    #[serde(flatten)]
    pub(crate) record: CallRecord,
    pub(crate) reason: Option<String>,
    pub(crate) args: Option<Value>,
    pub(crate) query: Option<Value>,
    pub(crate) handoff: Option<Value>,
    pub(crate) presented: Option<Value>,
    pub(crate) spans: Vec<Value>,
    pub(crate) evidence: Option<Evidence>,
    pub(crate) checks: Vec<Judgement>,
    #[serde(skip)]
    pub(crate) change: Option<String>,
}

impl Review {
    /// Finds a call or run by its id or the start of it, a task by its name, or the newest run by `last`.
    pub(crate) fn resolve(&self, id: &str) -> Result<Subject> {
        let texts = |sql: &str, parameter: &str| -> Result<Vec<String>> {
            Ok(self
                .index
                .prepare(sql)?
                .query_map([parameter], |row| row.get(0))?
                .collect::<Result<_, _>>()?)
        };
        let (id, lower) = (id.trim(), id.trim().to_lowercase());
        if lower == "last" {
            let newest = self
                .index
                .query_row("SELECT id FROM runs ORDER BY time DESC LIMIT 1", [], |row| row.get(0))
                .optional()?;
            return newest.map(Subject::Run).ok_or_else(|| usage!("there has been no run yet"));
        }
        let digits = lower.replace('-', "");
        let mut found = Vec::new();
        if let (4..=32, Ok(low), Ok(high)) = (
            digits.len(),
            Uuid::try_parse(&format!("{digits:0<32}")),
            Uuid::try_parse(&format!("{digits:f<32}")),
        ) {
            let mut calls = self.index.prepare(
                "SELECT id FROM calls WHERE id BETWEEN ?1 AND ?2 AND decision IS NOT NULL LIMIT 2",
            )?;
            found = calls
                .query_map([low.as_bytes(), high.as_bytes()], |row| {
                    row.get(0).map(|id| Subject::Call(Uuid::from_bytes(id)))
                })?
                .collect::<Result<_, _>>()?;
            let runs = "SELECT id FROM runs WHERE id BETWEEN ?1 AND ?1 || '~' UNION SELECT run FROM calls WHERE run BETWEEN ?1 AND ?1 || '~' LIMIT 2";
            found.extend(texts(runs, &lower)?.into_iter().map(Subject::Run));
        }
        // An agent chooses its tasks' names, so a whole id always means the call or the run.
        if digits.len() != 32 || found.is_empty() {
            found.extend(
                texts("SELECT task FROM calls WHERE task = ?1 LIMIT 1", id)?.into_iter().map(Subject::Task),
            );
        }
        match <[Subject; 1]>::try_from(found) {
            Ok([subject]) => Ok(subject),
            Err(found) if found.is_empty() => {
                Err(usage!("no call, run or task is named `{id}`; `veda log` lists them"))
            }
            Err(_) => Err(usage!("`{id}` could name more than one call, run or task; give more of the id")),
        }
    }

    /// Oldest first.
    pub(crate) fn each_call(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(CallRecord) -> Result<()>,
    ) -> Result<()> {
        let (condition, parameters) = filter.to_sql();
        let order = if filter.after.is_some() { "position" } else { "time" };
        let sql = match filter.last {
            Some(last) => format!(
                "SELECT * FROM (SELECT * FROM calls WHERE {condition} ORDER BY {order} DESC LIMIT {last}) ORDER BY {order}"
            ),
            None => format!("SELECT * FROM calls WHERE {condition} ORDER BY {order}"),
        };
        self.index
            .prepare(&sql)?
            .query_map(params_from_iter(parameters), record)?
            .try_for_each(|call| visit(call?))
    }

    pub(crate) fn calls(&self, filter: &Filter) -> Result<Vec<CallRecord>> {
        let mut calls = Vec::new();
        self.each_call(filter, |call| {
            calls.push(call);
            Ok(())
        })?;
        Ok(calls)
    }

    /// By agent, decision, code, rule, verdict and target; largest first.
    pub(crate) fn groups(&self, filter: &Filter) -> Result<Vec<Group>> {
        let (condition, parameters) = filter.to_sql();
        let sql = format!(
            "SELECT calls.*, size, first FROM calls JOIN (
               SELECT max(position) AS newest, count(*) AS size, min(time) AS first FROM calls WHERE {condition}
               GROUP BY agent, decision, code, rule, verdict, target
             ) ON position = newest ORDER BY size DESC, time"
        );
        let group = |row: &Row<'_>| {
            Ok(Group {
                calls: row.get("size")?,
                first: row.get("first")?,
                last: row.get("time")?,
                example: record(row)?,
            })
        };
        Ok(self
            .index
            .prepare(&sql)?
            .query_map(params_from_iter(parameters), group)?
            .collect::<Result<_, _>>()?)
    }

    pub(crate) fn count(&self, filter: &Filter) -> Result<u32> {
        let (condition, parameters) = filter.to_sql();
        Ok(self.index.query_row(
            &format!("SELECT count(*) FROM calls WHERE {condition}"),
            params_from_iter(parameters),
            |row| row.get(0),
        )?)
    }

    pub(crate) fn newest_position(&self) -> Result<i64> {
        Ok(self.index.query_row("SELECT coalesce(max(position), 0) FROM calls", [], |row| row.get(0))?)
    }

    pub(crate) fn call(&self, id: Uuid) -> Result<CallDetail> {
        let record = self.calls(&Subject::Call(id).into())?.pop().context("the call is not in the ledger")?;
        let (layout, mut spans, mut streams) = (self.home.ledger(), Vec::<Value>::new(), BTreeSet::new());
        for (number, offset) in record.spans.split_whitespace().filter_map(|place| place.split_once(':')) {
            let stream: String =
                self.index
                    .query_row("SELECT name FROM streams WHERE number = ?1", [number], |row| row.get(0))?;
            let mut lines = Lines::open(&layout.spans(&stream), offset.parse()?)?;
            spans.push(
                lines
                    .next_whole()?
                    .and_then(|line| serde_json::from_slice(line).ok())
                    .context("a span cannot be read; run `veda ledger verify`")?,
            );
            streams.insert(stream);
        }
        spans.sort_by_key(|span| span.get("timestamp").and_then(Value::as_str).map(str::to_owned));
        let handoff = spans.iter().find_map(|span| span.pointer("/metadata/handoff")).cloned();
        let mut call = CallDetail {
            record,
            reason: None,
            args: None,
            query: None,
            handoff,
            presented: None,
            spans,
            evidence: None,
            checks: Vec::new(),
            change: None,
        };
        for stream in streams {
            let mut lines = Lines::open(&layout.details(&stream), 0)?;
            while let Some(line) = lines.next_whole()? {
                let is_about_it = line
                    .get(..80)
                    .is_none_or(|start| memchr::memmem::find(start, call.record.call.as_bytes()).is_some());
                if let Some(detail) = is_about_it
                    .then(|| serde_json::from_slice::<Detail>(line).ok())
                    .flatten()
                    .filter(|detail| detail.call == id)
                {
                    (call.reason, call.args, call.query) = (
                        detail.reason.or(call.reason),
                        detail.args.or(call.args),
                        detail.query.or(call.query),
                    );
                    call.change = detail.change.or(call.change);
                    (call.presented, call.evidence) =
                        (detail.presented.or(call.presented), detail.evidence.or(call.evidence));
                }
            }
        }
        call.checks = call.evidence.iter().flat_map(Evidence::judgements).collect();
        Ok(call)
    }
}

impl Filter {
    fn to_sql(&self) -> (String, Vec<Cell>) {
        let text = |text: &String| Cell::Text(text.clone());
        let subject = self.subject.as_ref().map(|subject| match subject {
            Subject::Call(id) => ("id = ?", Cell::Blob(id.as_bytes().into())),
            Subject::Run(run) => ("run = ?", text(run)),
            Subject::Task(task) => ("task = ?", text(task)),
        });
        let tests = [
            subject,
            self.agent.as_ref().map(|agent| ("agent = ?", text(agent))),
            self.code.as_ref().map(|code| ("code = ?", text(&code.to_uppercase()))),
            self.since.map(|since| ("time >= ?", text(&veda_ledger::timestamp(since)))),
            self.after.map(|position| ("position > ?", Cell::Integer(position))),
        ];
        let (mut conditions, parameters): (Vec<_>, _) = tests.into_iter().flatten().unzip();
        conditions.push(if self.is_refused { "decision != 'allowed'" } else { "decision IS NOT NULL" });
        conditions.extend(self.is_write.then_some("effect != 'read'"));
        (conditions.join(" AND "), parameters)
    }
}

fn record(row: &Row<'_>) -> rusqlite::Result<CallRecord> {
    let mut call = CallRecord {
        position: row.get(0)?,
        call: Uuid::from_bytes(row.get(1)?).to_string(),
        time: row.get(2)?,
        run: row.get(3)?,
        agent: row.get(4)?,
        task: row.get(5)?,
        target: row.get(6)?,
        operation: row.get(7)?,
        effect: row.get(8)?,
        decision: row.get(9)?,
        code: row.get(10)?,
        rule: row.get(11)?,
        outcome: row.get(12)?,
        status: row.get(13)?,
        verdict: row.get(14)?,
        confidence: row.get(15)?,
        parent: row.get(16)?,
        phase: row.get(17)?,
        spans: row.get(18)?,
    };
    if call.phase == "2" && matches!(call.decision.as_str(), "allowed" | "would_refuse") {
        call.outcome.get_or_insert_with(|| "unknown".into());
    }
    Ok(call)
}
