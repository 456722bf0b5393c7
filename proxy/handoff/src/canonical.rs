//! The bytes that both seals cover. This is not RFC 8785: it is what JavaScript writes for an
//! object whose null members were dropped and whose keys were sorted with `localeCompare`.

use std::cmp::Ordering;
use std::sync::LazyLock;

use icu_collator::{Collator, CollatorBorrowed};
use serde_json::{Map, Number, Value};

/// The canonical form of `value`.
pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write_value(&mut out, value);
    out
}

/// The canonical form of an object, less the named members.
pub fn without(object: &Map<String, Value>, omitted: &[&str]) -> String {
    let mut out = String::new();
    write_object(&mut out, object, omitted);
    out
}

/// Names the first thing in `value` that the canonical form would silently leave unsigned.
pub fn unsignable(value: &Value) -> Option<String> {
    match value {
        Value::Number(number) if loses_digits(number) => Some(format!(
            "the integer {number} is above 2^53, so its low digits cannot be signed; send it as a string"
        )),
        Value::Array(items) => items.iter().find_map(unsignable),
        Value::Object(object) if object.contains_key(PROTOTYPE_KEY) => {
            Some(format!("a `{PROTOTYPE_KEY}` member cannot be signed"))
        }
        Value::Object(object) => object.values().find_map(unsignable),
        _ => None,
    }
}

/// Removes the members that the canonical form leaves out.
pub fn discard_null_members(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(discard_null_members),
        Value::Object(object) => {
            object.retain(|_, member| !member.is_null());
            object.values_mut().for_each(discard_null_members);
        }
        _ => {}
    }
}

/// JavaScript writes every number from 10^21 with an exponent, which claims no low digits.
fn loses_digits(number: &Number) -> bool {
    match number.as_i128() {
        Some(integer) => integer.unsigned_abs() > 1 << 53,
        None => number.as_f64().is_some_and(|float| (2f64.powi(63)..1e21).contains(&float.abs())),
    }
}

fn write_value(out: &mut String, value: &Value) {
    match value {
        Value::Number(number) => {
            out.push_str(ryu_js::Buffer::new().format(number.as_f64().unwrap_or_default()))
        }
        Value::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    out.push(',');
                }
                write_value(out, item);
            }
            out.push(']');
        }
        Value::Object(object) => write_object(out, object, &[]),
        // serde_json escapes exactly the characters that JavaScript does.
        Value::Null | Value::Bool(_) | Value::String(_) => out.push_str(&value.to_string()),
    }
}

fn write_object(out: &mut String, object: &Map<String, Value>, omitted: &[&str]) {
    let mut members: Vec<_> = object
        .iter()
        .filter(|(key, value)| !value.is_null() && *key != PROTOTYPE_KEY && !omitted.contains(&key.as_str()))
        .collect();
    members.sort_by(|(left, _), (right, _)| key_order(left, right));
    out.push('{');
    for (index, (key, value)) in members.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write_value(out, &Value::from(key.as_str()));
        out.push(':');
        write_value(out, value);
    }
    out.push('}');
}

fn key_order(left: &str, right: &str) -> Ordering {
    match (array_index(left), array_index(right)) {
        (Some(left), Some(right)) => left.cmp(&right),
        (Some(_), None) => Ordering::Less,
        (None, Some(_)) => Ordering::Greater,
        (None, None) => ROOT_COLLATION.compare(left, right),
    }
}

/// A key that JavaScript keeps in numeric order: `10`, but not `01`, `+1` or 2^32 - 1.
fn array_index(key: &str) -> Option<u32> {
    key.parse().ok().filter(|index: &u32| *index != u32::MAX && index.to_string() == key)
}

const PROTOTYPE_KEY: &str = "__proto__";

#[expect(clippy::expect_used, reason = "the root collation is compiled in, whatever the input")]
static ROOT_COLLATION: LazyLock<CollatorBorrowed<'static>> =
    LazyLock::new(|| Collator::try_new(Default::default(), Default::default()).expect("compiled data"));

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Value {
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn only_true_array_indices_come_first() {
        let value = parse(r#"{"4294967295":1,"4294967294":2,"+1":3,"0":4}"#);
        assert_eq!(to_string(&value), r#"{"0":4,"4294967294":2,"+1":3,"4294967295":1}"#);
    }

    #[test]
    fn names_what_would_go_unsigned() {
        for text in [r#"[{"__proto__":1}]"#, "9007199254740993", "-9007199254740993", "18446744073709551617"]
        {
            assert!(unsignable(&parse(text)).is_some(), "{text}");
        }
        for text in ["9007199254740992", "1e21", r#"{"a":[0.1,"__proto__"]}"#] {
            assert_eq!(unsignable(&parse(text)), None, "{text}");
        }
    }
}
