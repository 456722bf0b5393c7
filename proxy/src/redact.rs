//! The copy of a call's text that is kept for reviewers: without secrets, and of bounded size.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

pub(crate) fn value(value: &Value) -> Value {
    value_without(value, &|_| false)
}

/// The same, also without each text and number that `is_confidential`.
pub(crate) fn value_without(value: &Value, is_confidential: &dyn Fn(&str) -> bool) -> Value {
    copy(value, &mut { MAX_BYTES }, is_confidential)
}

/// Whether a copy may lack something that the original had.
pub(crate) fn is_partial(copy: &Value) -> bool {
    let is_cut =
        |text: &str| text.contains(MARK) || text.ends_with(" bytes in all]") || text.ends_with("more]");
    match copy {
        Value::String(text) => is_cut(text),
        Value::Array(items) => items.iter().any(is_partial),
        Value::Object(members) => members.iter().any(|(key, member)| is_cut(key) || is_partial(member)),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Replaces whatever has the shape of a well-known kind of token.
pub(crate) fn text(text: &str) -> Cow<'_, str> {
    match TOKEN_SHAPES.as_ref() {
        _ if text.len() < 16 => text.into(),
        Ok(shapes) => shapes.replace_all(text, MARK),
        Err(_) => MARK.into(),
    }
}

/// For evidence, which must still compare as the original does: secrets and very long texts become digests.
pub(crate) fn mask(
    key: &str,
    value: &mut Value,
    is_confidential: &dyn Fn(&str) -> bool,
    digest: &dyn Fn(&str) -> String,
) {
    let stand_in = |text: &str| format!("[redacted {:.24}]", digest(text));
    match value {
        Value::String(text) if text.starts_with("[redacted ") && text.len() == 35 => {}
        Value::String(text)
            if text.len() > MAX_EVIDENCE_TEXT_BYTES
                || is_confidential(text)
                || (key.len() > 4 && names_a_secret(key) && !text.is_empty()) =>
        {
            *text = stand_in(text)
        }
        Value::String(text) => {
            if let (16.., Ok(shapes)) = (text.len(), TOKEN_SHAPES.as_ref()) {
                *text = shapes
                    .replace_all(text, |found: &regex::Captures<'_>| stand_in(found.get_match().as_str()))
                    .into_owned();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| mask(key, item, is_confidential, digest)),
        Value::Object(members) => {
            members.iter_mut().for_each(|(key, member)| mask(key, member, is_confidential, digest))
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn copy(value: &Value, room: &mut usize, is_confidential: &dyn Fn(&str) -> bool) -> Value {
    *room = room.saturating_sub(8);
    match value {
        Value::String(text) if is_confidential(text) => MARK.into(),
        Value::Number(number) if is_confidential(&number.to_string()) => MARK.into(),
        Value::String(whole) => shorten(whole, room).into(),
        Value::Array(items) => {
            let mut kept: Vec<_> = items
                .iter()
                .map_while(|item| (*room > 0).then(|| copy(item, room, is_confidential)))
                .collect();
            if kept.len() < items.len() {
                kept.push(format!("[{} more]", items.len() - kept.len()).into());
            }
            kept.into()
        }
        Value::Object(members) => {
            let mut kept = Map::new();
            for (index, (key, member)) in members.iter().enumerate() {
                if *room == 0 {
                    kept.insert("[more]".into(), (members.len() - index).into());
                    break;
                }
                let is_secret = names_a_secret(key) && !member.is_boolean() && !member.is_null();
                let key = if is_confidential(key) { MARK.into() } else { shorten(key, room) };
                kept.insert(key, if is_secret { MARK.into() } else { copy(member, room, is_confidential) });
            }
            kept.into()
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
    }
}

fn shorten(whole: &str, room: &mut usize) -> String {
    // Redacted with a margin first, so that a token across the cut is not half kept.
    let mut kept = text(start_of(whole, MAX_TEXT_BYTES + 512)).into_owned();
    if whole.len() > MAX_TEXT_BYTES {
        kept = format!("{}… [{} bytes in all]", start_of(&kept, MAX_TEXT_BYTES), whole.len());
    }
    *room = room.saturating_sub(kept.len());
    kept
}

/// At most `bytes` of a text, cut between characters.
pub(crate) fn start_of(text: &str, bytes: usize) -> &str {
    text.get(..text.floor_char_boundary(bytes)).unwrap_or_default()
}

fn names_a_secret(key: &str) -> bool {
    const WHOLE: [&str; 7] = ["key", "sig", "code", "auth", "pass", "pwd", "jwt"];
    const ENDINGS: [&str; 17] = [
        "sovereignkey",
        "password",
        "passwd",
        "passphrase",
        "secret",
        "token",
        "apikey",
        "accesskey",
        "secretkey",
        "privatekey",
        "authorization",
        "cookie",
        "credential",
        "credentials",
        "signature",
        "assertion",
        "cvc",
    ];
    let key: String = start_of(key, 256)
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|letter| letter.to_ascii_lowercase())
        .collect();
    WHOLE.contains(&key.as_str()) || ENDINGS.iter().any(|ending| key.ends_with(ending))
}

static TOKEN_SHAPES: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    let shapes = [
        r"(?-u:\b)(?:sk|rk)_(?:live|test)_[0-9A-Za-z]{8,}",
        r"(?-u:\b)sk-[0-9A-Za-z_-]{20,}",
        r"(?-u:\b)(?:gh[pousr]_|github_pat_|glpat-|npm_|pypi-|hf_)[0-9A-Za-z_-]{20,}",
        r"(?-u:\b)xox[abeprs]-[0-9A-Za-z-]{10,}",
        r"(?-u:\b)(?:AKIA|ASIA)[0-9A-Z]{16}",
        r"(?-u:\b)(?:AIza|ya29\.)[0-9A-Za-z_-]{30,}",
        r"(?-u:\b)eyJ[0-9A-Za-z_-]{8,}\.[0-9A-Za-z_-]{8,}\.[0-9A-Za-z_-]*",
        r"(?-u:\b)[Bb]earer [0-9A-Za-z._~+/=-]{16,}",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----[0-9A-Za-z+/=\r\n ]*",
        // A password in a URL, and a secret that a command line assigns.
        r"://[0-9A-Za-z._%-]*:[!-.0-?A-~]+@",
        r"[?&](?:api[_-]?key|access_token|client_secret|password)=[0-9A-Za-z._~%+/=-]{8,}",
        r"(?:PASSWORD|PASSWD|SECRET|TOKEN|_KEY)=[!-~]+",
        r"--(?:password|passwd|secret|token|api-key)[= ][!-~]+",
        // Paths that are themselves the credential: Telegram bots, and Slack and Discord webhooks.
        r"(?-u:\b)bot[0-9]{6,}:[0-9A-Za-z_-]{30,}",
        r"services/T[0-9A-Z]{6,}/B[0-9A-Z]{6,}/[0-9A-Za-z]{16,}",
        r"webhooks/[0-9]{16,}/[0-9A-Za-z_-]{40,}",
    ];
    Regex::new(&shapes.join("|"))
});

pub(crate) const MARK: &str = "[redacted]";
const MAX_EVIDENCE_TEXT_BYTES: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_BYTES: usize = 32 << 10;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_go_by_name_and_by_shape() {
        let token = format!("ghp_{}", "a1".repeat(18));
        let kept = value(
            &json!({"card[cvc]": 123, "X-Api-Key": "k", "max_tokens": 5, "note": [format!("use {token} here")]}),
        );
        assert_eq!(
            kept,
            json!({"card[cvc]": MARK, "X-Api-Key": MARK, "max_tokens": 5, "note": ["use [redacted] here"]})
        );
    }

    #[test]
    fn a_command_line_loses_its_passwords() {
        let kept = text("PGPASSWORD=hunter2 psql postgres://bob:pw1@db/x http://host:80/a@b");
        assert_eq!(kept, "PG[redacted] psql postgres[redacted]db/x http://host:80/a@b");
    }

    #[test]
    fn the_copy_is_bounded_whatever_the_shape() {
        let wide: Map<_, _> = (0..50_000).map(|index| (index.to_string(), json!([]))).collect();
        for large in [json!("é".repeat(1 << 20)), json!(vec![0; 1 << 20]), wide.into()] {
            assert!(value(&large).to_string().len() < 2 * MAX_BYTES);
        }
    }
}
