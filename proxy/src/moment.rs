//! Times as people write them.

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

/// A time without an offset is local.
pub(crate) fn instant(text: &str) -> Option<Timestamp> {
    let local = || TimeZone::system().to_timestamp(text.trim().parse::<civil::DateTime>().ok()?).ok();
    text.trim().parse().ok().or_else(local)
}

pub(crate) fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let ago = || {
        Timestamp::now()
            .checked_sub(veda_policies::section::parse_duration(text.trim_end_matches("ago"))?)
            .ok()
    };
    instant(text)
        .or_else(ago)
        .ok_or("write a time such as 2027-01-02 or 2027-01-02T09:00Z, or a length such as 90m or 2d")
}
