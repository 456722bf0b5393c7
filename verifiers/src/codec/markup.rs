//! Chat text, without the formatting that a chat service adds to what it is sent.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Links are unwrapped, entities are unescaped, and emoji, which come back as their names, are left out.
pub(crate) fn plain(text: &str) -> Option<String> {
    static MARKUP: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let link = r"<(?<target>(?:[@#!]|[a-z]+:)[^<>|]*)(?:\|(?<label>[^<>]*))?>";
        let emoji =
            r":(?:[a-z][a-z0-9_+-]*|[+-]1):|[\p{Extended_Pictographic}\p{Emoji_Modifier}\u{fe0f}\u{200d}]";
        Regex::new(&format!("{link}|{emoji}")).ok()
    });
    let unwrapped = MARKUP.as_ref()?.replace_all(text, |found: &Captures<'_>| {
        let [target, label] =
            ["target", "label"].map(|name| found.name(name).map_or("", |part| part.as_str()));
        match label {
            _ if label.is_empty() || target.starts_with(['@', '#', '!']) => target.to_owned(),
            _ if target.ends_with(label) => label.to_owned(),
            _ => format!("{target}|{label}"),
        }
    });
    Some(unwrapped.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&").trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::plain;

    #[test]
    fn only_formatting_is_taken_out() {
        let alike = [
            ("R&D: a < b", "R&amp;D: a &lt; b"),
            (
                "see example.com or https://a.example/x",
                "see <http://example.com|example.com> or <https://a.example/x>",
            ),
            ("done 🎉 in <#C1>", "done :tada: in <#C1|general>"),
        ];
        for (sent, kept) in alike {
            assert_eq!(plain(sent).unwrap(), plain(kept).unwrap());
        }
        for (sent, kept) in
            [("<@U1> €5", "<@U2> €5"), ("€5", "£5"), ("<https://a|x>", "<https://b|x>"), ("1:30:5", "1:31:5")]
        {
            assert_ne!(plain(sent), plain(kept));
        }
    }
}
