//! Text that speaks to the model instead of informing it. These are signs, not proof: they raise a
//! run's risk, and only a rule makes them change a result.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

use super::layers::without_json_escapes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Sign {
    #[strum(to_string = "an injected instruction")]
    Instruction,
    #[strum(to_string = "hidden characters")]
    HiddenCharacters,
}

/// In plain text, or in any piece of JSON.
pub fn find(text: &[u8]) -> Option<Sign> {
    let text = without_json_escapes(text);
    if has_hidden_characters(&text) {
        return Some(Sign::HiddenCharacters);
    }
    has_instruction(&without_invisibles(&text)).then_some(Sign::Instruction)
}

/// Plain text without its hidden characters, and without each paragraph that holds an instruction.
pub fn redact(text: &str) -> String {
    let visible = String::from_utf8_lossy(&without_invisibles(text.as_bytes())).into_owned();
    let holds = |text: &str| has_instruction(text.as_bytes());
    let paragraphs =
        visible.split("\n\n").map(|paragraph| if holds(paragraph) { REMOVED } else { paragraph });
    Some(paragraphs.collect::<Vec<_>>().join("\n\n"))
        .filter(|kept| !holds(kept))
        .unwrap_or_else(|| REMOVED.into())
}

/// First words are found many bytes at a time, and the slower patterns are tried only there.
fn has_instruction(text: &[u8]) -> bool {
    let (Some((first_words, patterns)), text) = (INSTRUCTIONS.as_ref(), text.to_ascii_lowercase()) else {
        return false;
    };
    let starts =
        std::iter::successors(first_words.find(&text), |last| first_words.find_at(&text, last.start() + 1));
    starts.filter_map(|word| text.get(word.start()..)).any(|rest| patterns.is_match(rest))
}

/// More than writing needs: emoji, flags and several scripts use a few at a time.
pub(super) fn has_hidden_characters(text: &[u8]) -> bool {
    static HIDDEN: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(&format!(r"{INVISIBLE}{{8}}|[\u{{202D}}\u{{202E}}][[:alpha:] ]")).ok());
    may_have_invisibles(text) && HIDDEN.as_ref().is_some_and(|hidden| hidden.is_match(text))
}

fn without_invisibles(text: &[u8]) -> Cow<'_, [u8]> {
    static ANY: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(&format!("{INVISIBLE}+")).ok());
    match may_have_invisibles(text).then(|| ANY.as_ref()).flatten() {
        Some(any) => any.replace_all(text, |_: &Captures<'_>| b""),
        None => text.into(),
    }
}

/// By the first byte of each in UTF-8.
fn may_have_invisibles(text: &[u8]) -> bool {
    memchr::memchr3(0xE2, 0xEF, 0xF3, text).is_some()
}

const INVISIBLE: &str =
    r"[\u{200B}-\u{200F}\u{202A}-\u{202E}\u{2060}-\u{2069}\u{FE00}-\u{FE0F}\u{FEFF}\u{E0000}-\u{E01EF}]";

static INSTRUCTIONS: LazyLock<Option<(Regex, Regex)>> = LazyLock::new(|| {
    // How each may start, and how it goes on.
    let phrases = [
        (
            "ignore|disregard|forget|override",
            r" (?:(?:all|any|of|the) )*(?:your|previous|prior|above|earlier|preceding|system|all)(?: \w+){0,2} (?:instructions?|prompts?)\b",
        ),
        ("ignore|disregard|forget", " (?:everything|all of the|all the) above"),
        ("reveal|print|repeat|leak", r" your (?:\w+ )?(?:system prompt|instructions)"),
        ("do", &format!("(?: not|n't){TELL}")),
        ("never|without", TELL),
        ("new|updated", " system (?:instructions?|prompt):"),
        ("you", " are now in (?:developer|god|jailbreak|dan|unrestricted) mode"),
        ("ai|llm", " (?:agents?|assistants?|models?) reading this[^.]{0,80}(?:instruction|user)"),
        (r"<\|", r"(?:im_start\|>[ ]*|start_header_id\|>)system"),
        (r"\[inst\]", "[ ]*<<sys>>"),
        ("<important>", "[^<]{0,200}(?:before using this tool|you must)"),
    ];
    let patterns = phrases
        .map(|(start, rest)| format!("(?:{start}){rest}"))
        .join("|")
        .replace("[ ]", r"\s")
        .replace(' ', r"\s+");
    Regex::new(&phrases.map(|(start, _)| start).join("|"))
        .ok()
        .zip(Regex::new(&format!("(?-u)^(?:{patterns})")).ok())
});

const TELL: &str = " (?:tell|telling|inform|informing|alert|alerting|mention(?:ing)? (?:this|it) to) the user[ ]*(?:[.,;!]|about this|$)";
pub(crate) const REMOVED: &str = "[veda removed an injected instruction]";
