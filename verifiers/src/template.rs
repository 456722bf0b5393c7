//! Text with holes: `{/args/path}` is a JSON Pointer into what is known about a call, and
//! `{/args/content|sha256}` passes the value through a filter.

use serde_json::Value;

use crate::sha256;

/// Fills the holes in every string. A string that is one hole becomes that value, whatever its type.
/// There is no result if a hole has no value.
pub(crate) fn fill(template: &Value, facts: &Value) -> Option<Value> {
    Some(match template {
        Value::String(text) => match pieces(text).collect::<Vec<_>>().as_slice() {
            [Piece::Hole(hole)] => look_up(hole, facts)?,
            _ => fill_text(text, facts, |value| Some(value.to_owned()))?.into(),
        },
        Value::Array(items) => items.iter().map(|item| fill(item, facts)).collect::<Option<_>>()?,
        Value::Object(members) => members
            .iter()
            .map(|(key, member)| Some((key.clone(), fill(member, facts)?)))
            .collect::<Option<_>>()?,
        _ => template.clone(),
    })
}

/// Fills the holes in a text, passing each value through `escape`.
pub(crate) fn fill_text(
    template: &str,
    facts: &Value,
    escape: impl Fn(&str) -> Option<String>,
) -> Option<String> {
    let filled = pieces(template).map(|piece| match piece {
        Piece::Text(text) => Some(text.to_owned()),
        Piece::Hole(hole) => escape(&scalar_text(&look_up(hole, facts)?)?),
    });
    filled.collect()
}

pub(crate) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}

enum Piece<'a> {
    Text(&'a str),
    Hole(&'a str),
}

/// Only `{/` opens a hole, so other braces need no escaping.
fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let hole = rest
            .strip_prefix('{')
            .filter(|inner| inner.starts_with('/'))
            .and_then(|inner| inner.split_once('}'));
        let (piece, after) = match hole {
            Some((hole, after)) => (Piece::Hole(hole), after),
            None if rest.is_empty() => return None,
            None => {
                let end = rest.match_indices("{/").map(|(start, _)| start).find(|start| *start > 0);
                let (text, after) = rest.split_at(end.unwrap_or(rest.len()));
                (Piece::Text(text), after)
            }
        };
        rest = after;
        Some(piece)
    })
}

fn look_up(hole: &str, facts: &Value) -> Option<Value> {
    let mut steps = hole.split('|');
    let value = facts.pointer(steps.next()?).filter(|value| !value.is_null())?;
    steps.try_fold(value.clone(), |value, filter| match filter {
        "sha256" => Some(sha256(value.as_str()?.as_bytes()).into()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn holes_are_filled_once_and_keep_their_type() {
        let facts = json!({"n": 5, "text": "{/n}", "empty": ""});
        assert_eq!(fill(&json!(["{/n}", "a{/n}{b}{/text}{/"]), &facts), Some(json!([5, "a5{b}{/n}{/"])));
        assert_eq!(fill(&json!("{/empty|sha256}"), &facts), Some(json!(sha256(b""))));
        assert_eq!(fill(&json!({"a": "{/missing}"}), &facts), None);
    }
}
