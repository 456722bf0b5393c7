//! A target with the ids in its path generalised. Its method and host never are.

pub(super) fn of(target: &str) -> String {
    let path_start =
        target.split_once("://").and_then(|(before, rest)| Some(before.len() + 3 + rest.find('/')?));
    let Some((origin, rest)) = path_start.and_then(|start| target.split_at_checked(start)) else {
        return target.into();
    };
    let (path, tool) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
    format!("{origin}{}{tool}", of_path(path))
}

pub(super) fn of_path(path: &str) -> String {
    path.split('/').map(|segment| if is_id(segment) { "*" } else { segment }).collect::<Vec<_>>().join("/")
}

/// A number, a UUID, a hash, or a token such as `cus_9s6XKzkNRiz8i3`; not `v1`, `oauth2` or `2024-06-01`.
fn is_id(segment: &str) -> bool {
    let digits = segment.bytes().filter(u8::is_ascii_digit).count();
    let is_word = segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let is_date = segment.parse::<jiff::civil::Date>().is_ok() && segment.contains('-');
    let has_both_cases = segment.contains(|letter: char| letter.is_ascii_uppercase()) && segment.len() >= 14;
    segment == crate::redact::MARK
        || (is_word
            && !is_date
            && digits > 0
            && (digits == segment.len() || digits >= 3 && segment.len() >= 6 || has_both_cases))
        || segment.split_once('_').is_some_and(|(_, number)| is_word && digits > 0 && number.len() == digits)
}
