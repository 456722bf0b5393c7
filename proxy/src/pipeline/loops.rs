//! Stops an agent that repeats a failing call. A process counts for itself at once, and shares its
//! counts through the store a few times a second.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use veda_policies::Effect;

use super::{Case, Completion};
use crate::records::Outcome;
use crate::refusal::{Code, Refusal};
use crate::store::{self, Store, now};
use crate::watch::{FAILING, View};

#[derive(Default)]
pub(crate) struct Loops(DashMap<u64, Streak, foldhash::fast::RandomState>);

struct Streak {
    /// Zero once the call has succeeded.
    failures: u32,
    /// What the store has not heard of yet.
    news: Option<u32>,
    last: Instant,
}

/// One exact call by one agent, and how often it has failed in a row.
#[derive(Clone, Copy)]
pub(super) struct Repeat {
    key: u64,
    failures: u32,
    may_poll: bool,
}

pub(super) fn check(case: &mut Case, view: &View) -> Result<(), Refusal> {
    let (intake, call) = (&case.intake, &case.intake.call);
    // The same command is run again after each edit, and a body that was not read may be another.
    if intake.is_streamed || intake.shell.is_some() || call.is_session() || !case.steps.is_empty() {
        return Ok(());
    }
    let query = call
        .http
        .as_ref()
        .map(|http| (&http.query, http.headers.get(http::header::AUTHORIZATION).map(|login| login.len())));
    let key = foldhash::quality::FixedState::default().hash_one((
        &call.agent,
        &case.target,
        query,
        &intake.raw_args,
    ));
    let shared = || view.failing.get(&key.to_string()).copied().unwrap_or_default();
    let shared = if view.failing.is_empty() { 0 } else { shared() };
    let failures = match case.gateway.loops.0.get(&key).filter(|streak| streak.last.elapsed() < PAUSE) {
        Some(streak) if streak.news == Some(0) => 0,
        Some(streak) => streak.failures.max(shared),
        None => shared,
    };
    case.repeat = Some(Repeat { key, failures, may_poll: case.effect == Effect::Read && call.mcp.is_none() });
    if failures <= intake.caller.config.policy.strictness.retries {
        return Ok(());
    }
    let detail = format!("this very call has failed {} in a row", crate::terminal::count(failures, "time"));
    case.object(Refusal { retry_after: Some(PAUSE), ..Code::LoopDetected.because(detail) })
}

impl Loops {
    pub(super) fn note(&self, repeat: Repeat, ended: &Completion) {
        let is_waiting = match ended.status {
            Some(429) => true,
            None | Some(404 | 408 | 409 | 423 | 425 | 502..=504) => repeat.may_poll,
            Some(_) => false,
        };
        let last = Instant::now();
        match ended.outcome {
            Outcome::Error if !is_waiting && (repeat.failures > 0 || self.0.len() < MAX_STREAKS) => {
                let mut streak = self.0.entry(repeat.key).or_insert(Streak { failures: 0, news: None, last });
                let news = Some(streak.news.unwrap_or_default() + 1);
                *streak = Streak { failures: streak.failures.max(repeat.failures) + 1, news, last };
            }
            Outcome::Ok if repeat.failures > 0 => {
                self.0.insert(repeat.key, Streak { failures: 0, news: Some(0), last });
            }
            _ => {}
        }
    }

    /// Blocks on the store.
    pub(crate) fn share(&self, store: &Store) -> Result<(), store::Error> {
        let (mut failed, mut ended) = (Vec::new(), Vec::new());
        self.0.retain(|key, streak| {
            match streak.news.take() {
                Some(0) => ended.push(key.to_string()),
                Some(count) => failed.push((key.to_string(), count)),
                None => {}
            }
            streak.last.elapsed() < PAUSE
        });
        if !ended.is_empty() {
            store.unmark(FAILING, &ended)?;
        }
        if failed.is_empty() {
            Ok(())
        } else {
            store.mark(FAILING, &failed, now() + PAUSE.as_millis() as i64)
        }
    }
}

/// After this long without a failure, the call may be tried afresh.
const PAUSE: Duration = Duration::from_secs(60);
const MAX_STREAKS: usize = 2048;
