//! `multipart/related`, as Google's uploads use it: JSON metadata, then the content.

use std::ops::Range;

use memchr::memmem;

/// Where the first two parts' bodies are.
pub(crate) fn parts(content_type: &str, body: &[u8]) -> Option<[Range<usize>; 2]> {
    let boundary = content_type
        .split(';')
        .find_map(|parameter| parameter.trim().strip_prefix("boundary="))?
        .trim_matches('"');
    let delimiter = format!("--{boundary}");
    let starts: Vec<_> = memmem::find_iter(body, &delimiter).take(4).collect();
    let part = |start: usize, end: usize| {
        let text = body.get(start..end)?;
        let line_end = super::mail::line_end(text);
        let head = memmem::find(text, line_end.repeat(2).as_bytes())? + 2 * line_end.len();
        Some(start + head..end - line_end.len()).filter(|range| range.start <= range.end)
    };
    let [first, second, last] = starts.as_slice() else { return None };
    Some([part(*first, *second)?, part(*second, *last)?])
}
