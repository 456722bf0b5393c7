//! Finds and replaces parts of JSON text, and leaves every other byte as it was.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::value::RawValue;

/// The text of the value that `keys` lead to, through nested objects.
pub fn at<'a>(json: &'a str, keys: &[&str]) -> Option<&'a str> {
    keys.iter().try_fold(json, |json, key| {
        let members: HashMap<Cow<'a, str>, &'a RawValue> = serde_json::from_str(json).ok()?;
        members.get(*key).map(|member| member.get())
    })
}

/// `whole`, with each part (a slice of it) replaced.
pub fn splice(whole: &str, mut replacements: Vec<(&str, String)>) -> String {
    let offset = |part: &str| part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
    replacements.sort_by_key(|(part, _)| offset(part));
    let (mut spliced, mut done) = (String::with_capacity(whole.len()), 0);
    for (part, replacement) in replacements {
        spliced.extend([whole.get(done..offset(part)).unwrap_or_default(), &replacement]);
        done = offset(part).saturating_add(part.len());
    }
    spliced + whole.get(done..).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_parts_change() {
        let json = r#"{ "b": {"id": 1.0}, "\u0069d" : "é", "n": 1e400 }"#;
        let parts =
            vec![(at(json, &["id"]).unwrap(), "7".into()), (at(json, &["b", "id"]).unwrap(), "[]".into())];
        assert_eq!(splice(json, parts), r#"{ "b": {"id": []}, "\u0069d" : 7, "n": 1e400 }"#);
    }
}
