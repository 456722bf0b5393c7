use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::{Format, Places, short};
use crate::moment::moment;
use crate::review::{CallRecord, Filter, Review};
use crate::terminal::{inert, inert_lines};

/// Lists calls, oldest first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  veda log --refused --since 1h --group")]
pub(super) struct Log {
    /// Only calls that were refused, or would have been
    #[arg(long)]
    refused: bool,
    /// Only this run or task; `last` is the newest run
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only this code, such as RATE_LIMITED
    #[arg(long)]
    code: Option<String>,
    /// Only since a time (2027-01-02, 2027-01-02T09:00Z) or for a while back (90m, 2d)
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only the newest so many
    #[arg(long, short = 'n', value_name = "COUNT", conflicts_with = "group")]
    last: Option<u32>,
    /// One line for each kind of call, largest group first
    #[arg(long, conflicts_with = "follow")]
    group: bool,
    /// Keep printing new calls
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    format: Format,
}

impl Log {
    pub(super) fn run(self, places: &Places) -> Result<ExitCode> {
        let mut review = Review::open(&places.home()?)?;
        let subject = self.run.as_deref().map(|id| review.resolve(id)).transpose()?;
        let mut filter = Filter {
            subject,
            agent: self.agent,
            code: self.code,
            since: self.since,
            is_refused: self.refused,
            last: self.last,
            ..Filter::default()
        };
        let mut out = BufWriter::new(io::stdout().lock());
        let print = |out: &mut BufWriter<_>, call: &CallRecord| {
            let text = if self.format.json { serde_json::to_string(call)? } else { line(call) };
            anyhow::Ok(writeln!(out, "{}", inert_lines(&text))?)
        };
        if self.group {
            for group in review.groups(&filter)? {
                let text = if self.format.json {
                    serde_json::to_string(&group)?
                } else {
                    format!("{:>7}  {}", group.calls, line(&group.example))
                };
                writeln!(out, "{}", inert_lines(&text))?;
            }
        } else {
            review.each_call(&filter, |call| print(&mut out, &call))?;
        }
        out.flush()?;
        if !self.follow {
            return Ok(ExitCode::SUCCESS);
        }
        (filter.after, filter.last) = (Some(review.newest_position()?), None);
        loop {
            std::thread::sleep(Duration::from_millis(200));
            review.refresh()?;
            // A call gets a moment to end, so that its line has its outcome.
            let moment_ago = veda_ledger::timestamp(Timestamp::now() - SignedDuration::from_secs(1));
            for call in review
                .calls(&filter)?
                .iter()
                .take_while(|call| call.outcome.as_deref() != Some("unknown") || call.time < moment_ago)
            {
                print(&mut out, call)?;
                filter.after = Some(call.position);
            }
            out.flush()?;
        }
    }
}

pub(super) fn line(call: &CallRecord) -> String {
    format!(
        "{}  {}  {}  {:<24}  {}",
        local_time(&call.time),
        short(&call.call),
        inert(&call.agent),
        result(call),
        inert(&call.target)
    )
}

/// Such as `allowed 200`, `allowed ok PASS` or `refused POLICY_DENIED`.
pub(super) fn result(call: &CallRecord) -> String {
    let outcome =
        call.status.filter(|_| call.code.is_none()).map(|status| status.to_string()).or(call.outcome.clone());
    let planned = (call.phase == "1").then(|| "(plan)".to_owned());
    [Some(call.decision.clone()), planned, outcome, call.code.clone(), call.verdict.clone()]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ")
}

pub(super) fn local_time(time: &str) -> String {
    static ZONE: std::sync::LazyLock<TimeZone> = std::sync::LazyLock::new(TimeZone::system);
    time.parse::<Timestamp>()
        .map_or_else(|_| time.to_owned(), |time| ZONE.to_datetime(time).strftime("%F %T").to_string())
}
