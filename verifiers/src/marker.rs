//! Markers: `veda` and 40 hex digits, which fit every provider's slot.

/// `tag` is a keyed digest of what the marker stands for.
pub fn from_tag(tag: &[u8; 32]) -> String {
    format!("{PREFIX}{:.DIGITS$}", const_hex::encode(tag))
}

/// Every marker in a text.
pub fn all_in(text: &str) -> impl Iterator<Item = &str> {
    let starts =
        text.match_indices(PREFIX).filter_map(|(start, _)| text.get(start..start + PREFIX.len() + DIGITS));
    starts.filter(|found| found.bytes().skip(PREFIX.len()).all(|byte| byte.is_ascii_hexdigit()))
}

const PREFIX: &str = "veda";
const DIGITS: usize = 40;

/// The header that carries a marker in mail, and the property that does in a calendar.
pub const HEADER: &str = "X-Veda-Marker";
