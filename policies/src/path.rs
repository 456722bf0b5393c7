//! A URL's path is forwarded as sent, so it is judged in both ways that servers read one.

use percent_encoding::percent_decode_str;

use crate::{Ambiguity, Pattern};

#[derive(Clone, Debug)]
pub struct UrlPath {
    sent: String,
    strict: Option<String>,
    loose: Option<String>,
}

impl UrlPath {
    pub fn parse(sent: &str) -> Result<Self, Ambiguity> {
        let mut path = Self { sent: sent.to_owned(), strict: None, loose: None };
        if sent.contains(['%', '\\', ';']) || sent.contains("//") {
            let strict = strict_form(sent);
            path.loose = Some(loose_form(sent)).filter(|loose| *loose != strict);
            path.strict = Some(strict);
        }
        let loosest = path.loose().unwrap_or(path.strict());
        if loosest.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(Ambiguity(
                "the path has a `.` or `..` segment, which servers resolve differently".into(),
            ));
        }
        if loosest.contains('\0') {
            return Err(Ambiguity("the path holds a NUL, where some servers end it".into()));
        }
        Ok(path)
    }

    pub fn as_sent(&self) -> &str {
        &self.sent
    }

    /// Escapes decoded, but for those of the characters that give a path its structure.
    pub fn strict(&self) -> &str {
        self.strict.as_deref().unwrap_or(&self.sent)
    }

    /// Where it differs: every escape decoded, `\` as `/`, slashes merged and `;parameters` dropped.
    pub fn loose(&self) -> Option<&str> {
        self.loose.as_deref()
    }
}

/// A pattern in each form that a path is read in.
#[derive(Clone, Debug)]
pub(crate) struct PathPattern {
    strict: Pattern,
    loose: Pattern,
    /// Both of the above, folded.
    pub(crate) folded: [Pattern; 2],
}

impl PathPattern {
    pub(crate) fn new(text: &str) -> Self {
        let (strict, loose) = (strict_form(text), loose_form(text));
        let folded = [&strict, &loose].map(|form| Pattern::new(without_final_slash(&form.to_lowercase())));
        Self { strict: Pattern::new(&strict), loose: Pattern::new(&loose), folded }
    }

    pub(crate) fn matches(&self, path: &str, is_loose: bool) -> bool {
        if is_loose { &self.loose } else { &self.strict }.matches(path)
    }

    /// Many servers ignore letter case and a final slash, so a restriction does too.
    pub(crate) fn covers(&self, path: &str) -> bool {
        let path = path.to_lowercase();
        self.folded
            .iter()
            .any(|pattern| pattern.matches(&path) || pattern.matches(without_final_slash(&path)))
    }
}

pub(crate) fn without_final_slash(path: &str) -> &str {
    path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path)
}

fn strict_form(path: &str) -> String {
    let mut guarded = String::with_capacity(path.len());
    for (index, piece) in path.split('%').enumerate() {
        match piece.split_at_checked(2).map(|(code, rest)| (code.to_ascii_uppercase(), rest)) {
            _ if index == 0 => guarded.push_str(piece),
            Some((code, rest)) if STRUCTURAL.contains(&code.as_str()) => guarded.extend(["%25", &code, rest]),
            _ => guarded.extend(["%", piece]),
        }
    }
    decode(&guarded)
}

fn loose_form(path: &str) -> String {
    // Three times, for a chain of servers that each decode.
    let decoded = decode(&decode(&decode(path)));
    let mut loose = String::with_capacity(decoded.len());
    for (index, segment) in decoded.split(['/', '\\']).enumerate() {
        if index > 0 && !loose.ends_with('/') {
            loose.push('/');
        }
        loose.push_str(segment.split(';').next().unwrap_or_default());
    }
    loose
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// `%`, `/`, `;`, `\`, `?` and `#`.
const STRUCTURAL: [&str; 6] = ["25", "2F", "3B", "5C", "3F", "23"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_path_has_its_readings() {
        for (sent, strict, loose) in [
            ("/a/b.c/", "/a/b.c/", None),
            ("/%61dmin/%C3%A9", "/admin/é", None),
            ("/@scope%2fname", "/@scope%2Fname", Some("/@scope/name")),
            ("//a;v=1\\b", "//a;v=1\\b", Some("/a/b")),
            ("/%2561", "/%2561", Some("/a")),
            ("/100%/%zz", "/100%/%zz", None),
        ] {
            let path = UrlPath::parse(sent).unwrap();
            assert_eq!((path.as_sent(), path.strict(), path.loose()), (sent, strict, loose));
        }
    }

    #[test]
    fn every_spelling_of_a_dot_segment_is_refused() {
        for sent in [
            "/a/../b",
            "/a/./b",
            "/..",
            "/a/%2e%2E/b",
            "/a/..%2fb",
            "/a/..;/b",
            "/a\\..\\b",
            "/%252e%252e/",
            "/a%00",
        ] {
            assert!(UrlPath::parse(sent).is_err(), "{sent}");
        }
    }
}
