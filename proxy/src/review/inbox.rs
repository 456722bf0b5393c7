//! Holds, failed verifications and refusals, in groups that a reviewer deals with at once.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use uuid::Uuid;

use super::{CallRecord, Filter, Review, approval};
use crate::environment::usage;
use crate::gateway::Gateway;
use crate::records::event;
use crate::store::{OPEN_FOR, Store, now};

#[derive(Default)]
pub(crate) struct InboxFilter {
    pub(crate) class: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) text: Option<String>,
    /// Those that were dealt with too.
    pub(crate) shows_all: bool,
}

#[derive(Serialize)]
pub(crate) struct InboxGroup {
    id: String,
    class: String,
    agent: String,
    code: Option<String>,
    rule: Option<String>,
    template: String,
    calls: i64,
    first: String,
    last: String,
    newest: Uuid,
    state: State,
    muted_until: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    New,
    /// It was acknowledged, and has had calls since.
    Returned,
    Acknowledged,
    Muted,
}

#[derive(Clone, Copy)]
pub(crate) enum Triage {
    Answer(bool),
    Acknowledge,
    Mute(Timestamp),
}

#[derive(Default, Serialize)]
pub(crate) struct Triaged {
    done: usize,
    skipped: usize,
}

impl Review {
    /// Those that have never been seen come first; within each state, the one with the newest call.
    pub(crate) fn inbox(&self, store: &Store, filter: &InboxFilter) -> Result<Vec<InboxGroup>> {
        let query = "SELECT kind, class, agent, code, rule, template, sum(calls), min(first), max(last),
                       (SELECT newest FROM kinds own WHERE own.kind = kinds.kind ORDER BY last DESC LIMIT 1)
                     FROM kinds WHERE class = coalesce(?1, class) AND agent = coalesce(?2, agent)
                       AND (?3 IS NULL OR instr(lower(concat_ws(' ', template, code, rule, agent)), lower(?3)))
                     GROUP BY kind";
        let notes = store.reviews()?;
        let group = |row: &rusqlite::Row<'_>| {
            let (id, last) = (format!("{:016x}", row.get::<_, i64>(0)?), row.get::<_, String>(8)?);
            let (seen_until, muted_until) =
                notes.get(&id).map_or((None, 0), |(seen, muted)| (Some(seen), *muted));
            let state = match seen_until {
                _ if muted_until > now() => State::Muted,
                Some(seen) if *seen >= last => State::Acknowledged,
                Some(_) => State::Returned,
                None => State::New,
            };
            Ok(InboxGroup {
                class: row.get(1)?,
                agent: row.get(2)?,
                code: row.get(3)?,
                rule: row.get(4)?,
                template: row.get(5)?,
                calls: row.get(6)?,
                first: row.get(7)?,
                newest: Uuid::from_bytes(row.get(9)?),
                muted_until: Timestamp::from_millisecond(muted_until).ok().filter(|_| state == State::Muted),
                id,
                last,
                state,
            })
        };
        let mut statement = self.index.prepare_cached(query)?;
        let mut groups: Vec<_> = statement
            .query_map((&filter.class, &filter.agent, &filter.text), group)?
            .collect::<Result<_, _>>()?;
        for group in groups.iter_mut().filter(|group| group.class == "held" && group.state <= State::Returned)
        {
            if self.open_calls(store, group_key(&group.id)?, Timestamp::now(), 1)?.is_empty() {
                group.state = State::Acknowledged;
            }
        }
        groups.retain(|group| filter.shows_all || group.state <= State::Returned);
        groups.sort_by(|left, right| (left.state, &right.last).cmp(&(right.state, &left.last)));
        Ok(groups)
    }

    /// Covers only calls `upto` the newest that the reviewer saw. An answer counts calls; the rest count groups.
    pub(crate) fn triage(
        &self,
        gateway: &Gateway,
        groups: &[String],
        action: Triage,
        upto: Option<Timestamp>,
        by: &str,
    ) -> Result<Triaged> {
        ensure!(groups.len() <= 5000, usage!("name at most 5,000 groups at once"));
        let (upto, mut triaged, mut seen) =
            (upto.unwrap_or(Timestamp::MAX).min(Timestamp::now()), Triaged::default(), Vec::new());
        for id in groups {
            let kind = group_key(id)?;
            if !self.index.prepare_cached("SELECT 1 FROM kinds WHERE kind = ?1")?.exists([kind])? {
                triaged.skipped += 1;
                continue;
            }
            let done = match action {
                Triage::Answer(is_approved) => self.answer_group(gateway, kind, upto, is_approved, by)?,
                Triage::Acknowledge => gateway.act(event::ACKNOWLEDGED, by, id).map(|()| 1)?,
                Triage::Mute(until) => {
                    gateway.act(event::MUTED, by, &format!("{id} until {until}")).map(|()| 1)?
                }
            };
            (triaged.done, triaged.skipped) = (triaged.done + done, triaged.skipped + usize::from(done == 0));
            seen.extend((done > 0).then(|| format!("{kind:016x}")));
        }
        let muted_until = if let Triage::Mute(until) = action { until.as_millisecond() } else { 0 };
        gateway.store.review(&seen, &veda_ledger::timestamp(upto), muted_until)?;
        gateway.watch.refresh()?;
        Ok(triaged)
    }

    fn answer_group(
        &self,
        gateway: &Gateway,
        kind: i64,
        upto: Timestamp,
        is_approved: bool,
        by: &str,
    ) -> Result<usize> {
        let open = self.open_calls(&gateway.store, kind, upto, usize::MAX)?;
        open.iter()
            .map(|(call, key)| Ok(usize::from(approval::answer_key(gateway, call, key, is_approved, by)?)))
            .sum()
    }

    /// The `most` newest calls of a group that have no answer yet, with their keys. Each is listed once, however often it was tried.
    fn open_calls(
        &self,
        store: &Store,
        kind: i64,
        upto: Timestamp,
        most: usize,
    ) -> Result<Vec<(CallRecord, String)>> {
        let (since, until) =
            (Timestamp::from_millisecond(now() - OPEN_FOR)?, upto + jiff::SignedDuration::from_micros(1));
        let calls = self.calls(&Filter {
            kind: Some(kind),
            since: Some(since),
            until: Some(until),
            last: Some(5000),
            ..Filter::default()
        })?;
        let (mut details, mut keys, mut open) = (self.details(&calls)?, HashSet::new(), Vec::new());
        for call in calls.into_iter().rev() {
            let key = details.remove(&call.call.parse()?).and_then(|detail| detail.approval_key);
            if let Some(key) = key.filter(|key| open.len() < most && keys.insert(key.clone()))
                && store.approval(&key, approval::asked_at(&call.time)?)? == "open"
            {
                open.push((call, key));
            }
        }
        Ok(open)
    }
}

pub(crate) fn group_key(id: &str) -> Result<i64> {
    i64::from_str_radix(id, 16).map_err(|_| usage!("`{id:.100}` is not the id of a group"))
}
