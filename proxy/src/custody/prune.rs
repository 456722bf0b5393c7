//! Removes whole closed streams, oldest first. Each leaves a signed tombstone and a record.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;
use uuid::Uuid;

use super::with_upkeep;
use crate::gateway::Gateway;
use crate::records::event;

/// A stream goes if it ended `before` a time, or while the ledger is over `max_size`.
pub(crate) struct Order<'a> {
    pub(crate) before: Option<SystemTime>,
    pub(crate) max_size: Option<u64>,
    pub(crate) by: &'a str,
    pub(crate) is_dry: bool,
}

#[derive(Default, Serialize)]
pub(crate) struct Pruned {
    pub(crate) pruned: Vec<String>,
    pub(crate) bytes: u64,
    /// Each that was due, and why it stays.
    pub(crate) kept: Vec<(String, &'static str)>,
}

/// Blocks.
pub(crate) fn prune(gateway: &Gateway, order: &Order<'_>) -> Result<Pruned> {
    let layout = gateway.home.ledger();
    let streams: Vec<_> =
        layout.streams()?.into_iter().map(|stream| (layout.footprint(&stream), stream)).collect();
    let total: u64 = streams.iter().map(|((bytes, _), _)| bytes).sum();
    let (mut report, mut needed) = (Pruned::default(), None);
    for ((bytes, written), stream) in streams {
        let is_old = written.zip(order.before).is_some_and(|(written, before)| written < before);
        let is_due = is_old || order.max_size.is_some_and(|most| total - report.bytes > most);
        if !is_due || layout.marker(&stream).exists() {
            continue;
        }
        let needed = match &needed {
            Some(needed) => needed,
            None => &*needed.insert(gateway.store.calls_in_hand(gateway.config.load().retention.keep)?),
        };
        let is_needed = AtomicBool::new(false);
        let observe = |lines: &[&[u8]]| {
            let mut calls = lines
                .iter()
                .filter_map(|line| Uuid::try_parse_ascii(veda_ledger::member(line, "step_id")?).ok());
            is_needed
                .fetch_or(!needed.is_empty() && calls.any(|call| needed.contains(&call)), Ordering::Relaxed);
        };
        match with_upkeep(gateway, |upkeep| Ok(upkeep.condemn(&stream, order.by, &observe)?))? {
            None => report.kept.push((stream, "it does not verify")),
            Some(_) if is_needed.into_inner() => {
                report.kept.push((stream, "it has a write that is unsettled or can be undone"))
            }
            Some(tombstone) => {
                if !order.is_dry {
                    gateway.act(event::PRUNED, order.by, &stream)?;
                    // A fleet's database keeps the stream: only this home's copy goes.
                    match gateway.store.is_fleet() {
                        true => gateway.publish(layout.note(veda_ledger::Kind::Head, &stream)?.as_slice())?,
                        false => gateway.store.keep_notes(std::slice::from_ref(&tombstone))?,
                    }
                    with_upkeep(gateway, |upkeep| Ok(upkeep.remove(&tombstone)?))?;
                }
                report.bytes += bytes;
                report.pruned.push(stream);
            }
        }
    }
    // What is older than every record can no longer be looked up.
    let oldest = layout.streams()?.first().and_then(|stream| veda_ledger::began_at(stream));
    if let Some(oldest) =
        oldest.filter(|_| !order.is_dry && !report.pruned.is_empty() && !gateway.store.is_fleet())
    {
        gateway.store.forget_jobs_before(oldest.as_millisecond())?;
    }
    Ok(report)
}
