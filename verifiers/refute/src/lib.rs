//! Looks for ways in which a run could have gone wrong and still met its contract.
//!
//! It only suggests. It does not depend on the `verdict` crate, so it cannot name a verdict, let alone make one.

use std::collections::BTreeMap;

use serde_json::Value;

/// What a contract's check covers.
pub struct Coverage<'a> {
    pub name: &'a str,
    pub operation: Option<&'a str>,
    pub has_count: bool,
    /// The JSON Pointers that it tests.
    pub paths: Vec<&'a str>,
}

/// A write that the run made.
pub struct Write<'a> {
    pub operation: &'a str,
    /// The fields that the call set, by JSON Pointer, with what was found there.
    pub fields: Vec<(String, Value)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Suggestion {
    /// What would go unnoticed.
    pub gap: String,
    /// What to add to the contract.
    pub toml: String,
}

pub fn suggest(checks: &[Coverage<'_>], writes: &[Write<'_>]) -> Vec<Suggestion> {
    let mut by_operation = BTreeMap::<_, Vec<_>>::new();
    writes.iter().for_each(|write| by_operation.entry(write.operation).or_default().push(write));
    let mut suggestions = Vec::new();
    for check in checks.iter().filter(|check| !check.has_count) {
        let made = check.operation.and_then(|operation| by_operation.get(operation)).map_or(1, Vec::len);
        suggestions.push(Suggestion {
            gap: format!("`{}` would pass if the action happened twice", check.name),
            toml: format!("count = {made}"),
        });
    }
    for (operation, writes) in by_operation {
        let covering: Vec<_> = checks.iter().filter(|check| check.operation == Some(operation)).collect();
        for check in &covering {
            let untested = expectations(&writes, &check.paths);
            if !untested.is_empty() {
                suggestions.push(Suggestion {
                    gap: format!("`{}` would pass with any value in these fields", check.name),
                    toml: untested,
                });
            }
        }
        if covering.is_empty() {
            let name = Value::from(operation);
            let toml = format!(
                "[[check]]\nname = {name}\noperation = {name}\ncount = {}\n{}",
                writes.len(),
                expectations(&writes, &[])
            );
            suggestions.push(Suggestion {
                gap: format!("no check covers `{operation}`, which the run called"),
                toml: toml.trim_end().into(),
            });
        }
    }
    suggestions
}

/// An `expect` key for the fields that all the writes set, and that are not `tested` already.
fn expectations(writes: &[&Write<'_>], tested: &[&str]) -> String {
    let fields = writes
        .first()
        .into_iter()
        .flat_map(|write| &write.fields)
        .filter(|(path, _)| !tested.contains(&path.as_str()));
    let each = fields.filter_map(|(path, _)| {
        let found = writes.iter().map(|write| {
            write.fields.iter().find(|(other, _)| other == path).map(|(_, value)| value.to_string())
        });
        let mut values: Vec<_> = found.collect::<Option<_>>()?;
        values.sort();
        values.dedup();
        let predicate = if let [value] = values.as_slice() {
            format!("equals = {value}")
        } else {
            format!("one_of = [{}]", values.join(", "))
        };
        (predicate.len() <= 200 && !predicate.contains(['{', '\u{7f}']) && !predicate.contains("null"))
            .then(|| format!("{{ path = {}, {predicate} }}", Value::from(path.as_str())))
    });
    Some(each.collect::<Vec<_>>())
        .filter(|all| !all.is_empty())
        .map(|all| format!("expect = [{}]", all.join(", ")))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_missing_counts_fields_and_operations() {
        let refund = |amount: u32| Write {
            operation: "refund",
            fields: vec![("/amount".into(), amount.into()), ("/charge".into(), "ch_1".into())],
        };
        let writes = [refund(1), refund(2), Write { operation: "mail", fields: Vec::new() }];
        let check = Coverage {
            name: "refunded",
            operation: Some("refund"),
            has_count: false,
            paths: vec!["/charge"],
        };
        let found: Vec<_> =
            suggest(&[check], &writes).into_iter().map(|suggestion| suggestion.toml).collect();
        assert_eq!(
            found,
            [
                "count = 2",
                "[[check]]\nname = \"mail\"\noperation = \"mail\"\ncount = 1",
                r#"expect = [{ path = "/amount", one_of = [1, 2] }]"#
            ]
        );
    }
}
