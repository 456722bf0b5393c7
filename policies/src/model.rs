//! What a call to a model may use, what it did use, and what that costs.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::Deserialize;
use serde_json::Value;
use toml::Spanned;

use self::Counted::{Input, Output, Total};
use crate::section::Text;
use crate::{Call, Mistake, Pattern};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub input: i64,
    pub output: i64,
}

/// A request to a model.
pub struct Asking<'a> {
    pub model: Option<&'a str>,
    /// No token is shorter than a byte, so this bounds what the request itself holds.
    pub most: Tokens,
    /// It sets no limit on its answer, so `most` is only a guess.
    pub is_open_ended: bool,
}

impl<'a> Asking<'a> {
    pub fn read(call: &'a Call, bytes: usize) -> Result<Self, String> {
        let args = call.args.json().ok_or("its body is not JSON")?;
        let largest = |pointers: &[&str]| {
            let given =
                pointers.iter().filter_map(|pointer| args.pointer(pointer)).filter(|found| !found.is_null());
            let counts = given.map(|found| {
                found.as_i64().filter(|count| *count >= 0).ok_or("a limit in it is not a count")
            });
            counts.collect::<Result<Vec<_>, _>>().map(|counts| counts.into_iter().max())
        };
        // To Anthropic a limit of 0 asks for no answer; others may take it for no limit.
        let limit = largest(&LIMITS)?
            .filter(|limit| *limit > 0 || call.operation.starts_with("anthropic."))
            .or(call.operation.ends_with(".analyse").then_some(0));
        let answers = largest(&[
            "/n",
            "/best_of",
            "/generationConfig/candidateCount",
            "/generation_config/candidate_count",
        ])?
        .map_or(1, |answers| answers.max(1));
        let prompts = args
            .get("prompt")
            .and_then(Value::as_array)
            .filter(|prompts| !prompts.iter().all(Value::is_number));
        let answers = answers.saturating_mul(prompts.map_or(1, |prompts| prompts.len() as i64));
        let in_path = || call.http.as_ref()?.path.strict().split_once("/models/")?.1.split(':').next();
        Ok(Self {
            model: in_path().or_else(|| args.get("model").and_then(Value::as_str)),
            most: Tokens {
                input: bytes.try_into().unwrap_or(i64::MAX),
                output: limit.unwrap_or(OPEN_ENDED).saturating_mul(answers),
            },
            is_open_ended: limit.is_none(),
        })
    }
}

/// Reads the usage out of an OpenAI, Anthropic or Gemini answer as it passes, whether it is a document or events.
#[derive(Default)]
pub struct UsageReader {
    tail: Vec<u8>,
    counts: [Option<i64>; COUNTS.len()],
    is_broken: bool,
    is_in_last_event: bool,
    is_final: bool,
}

impl UsageReader {
    /// Counts only grow through a stream, so the largest of each stands. A model cannot lower one:
    /// within its text, the quotes of a key would be escaped.
    pub fn feed(&mut self, piece: &[u8]) {
        static COUNT: LazyLock<Option<Regex>> = LazyLock::new(|| {
            let names = COUNTS.map(|(name, _)| name).join("|");
            Regex::new(&format!(r#"(?-u)"({names})"\s*:\s*(\d{{1,12}})"#)).ok()
        });
        self.tail.extend_from_slice(piece);
        let usages =
            memchr::memmem::find_iter(&self.tail, b"\"usage").filter_map(|start| self.tail.get(start..));
        let counts_in = |text| {
            COUNT.iter().flat_map(move |count| count.captures_iter(text)).filter_map(|found| {
                let (_, [name, digits]) = found.extract();
                Some((
                    COUNTS.iter().position(|(known, _)| known.as_bytes() == name)?,
                    String::from_utf8_lossy(digits).parse::<i64>().ok()?,
                ))
            })
        };
        for usage in usages.map(|rest| rest.get(..USAGE_BYTES).unwrap_or(rest)) {
            // Anthropic bills each of an answer's `iterations`.
            let iterations = memchr::memmem::find(usage, b"\"iterations\"")
                .and_then(|start| usage.get(start..)?.split(|byte| *byte == b']').next());
            let mut sums = [0; COUNTS.len()];
            let summed = counts_in(iterations.unwrap_or_default()).filter_map(|(kind, count)| {
                let sum = sums.get_mut(kind)?;
                *sum += count;
                Some((kind, *sum))
            });
            for (kind, count) in counts_in(usage).chain(summed) {
                self.counts.get_mut(kind).into_iter().for_each(|most| *most = (*most).max(Some(count)));
            }
        }
        // An error in mid-stream leaves the early counts standing, which are too low.
        let has = |line: &str| memchr::memmem::find(&self.tail, line.as_bytes()).is_some();
        self.is_broken |= has("\nevent: error");
        // These two carry the usage, so they must arrive whole.
        self.is_in_last_event |= has("\nevent: response.completed") || has("\nevent: response.incomplete");
        self.is_final |= has("\ndata: [DONE]")
            || has("\nevent: message_stop")
            || (self.is_in_last_event && self.tail.ends_with(b"\n\n"));
        self.tail.drain(..self.tail.len().saturating_sub(USAGE_BYTES));
    }

    /// Whether a stream has said that it is over.
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    /// Nothing, if the answer did not say.
    pub fn tokens(&self, may_lack_output: bool) -> Option<Tokens> {
        let sum = |wanted: Counted| {
            let counts = COUNTS.iter().zip(self.counts).filter(|((_, counted), _)| *counted == wanted);
            counts.filter_map(|(_, count)| count).reduce(i64::saturating_add)
        };
        let input = sum(Input).filter(|_| !self.is_broken)?;
        let output = sum(Output).or(may_lack_output.then_some(0))?;
        // Some servers count thinking only in the total.
        Some(Tokens { input, output: output.max(sum(Total).unwrap_or_default() - input) })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriceSection {
    model: Text,
    input: Spanned<f64>,
    output: Spanned<f64>,
}

/// For a million tokens.
#[derive(Clone, Copy, Debug)]
pub struct Price {
    input: f64,
    output: f64,
}

impl Price {
    /// Each token counts as one.
    pub(crate) const COUNTING: Self = Self { input: 1.0, output: 1.0 };

    /// In millionths of the prices' unit, rounded up.
    pub fn of(self, tokens: Tokens) -> i64 {
        (tokens.input as f64 * self.input + tokens.output as f64 * self.output).ceil() as i64
    }
}

pub struct Prices(Vec<(Pattern, Price)>);

impl Prices {
    pub(crate) fn compile(sections: &[PriceSection]) -> Result<Self, Mistake> {
        let amount = |given: &Spanned<f64>| {
            let amount = Some(*given.get_ref()).filter(|amount| (0.0..1e9).contains(amount));
            amount.ok_or_else(|| Mistake::new(given.span(), "a price is a number from 0 to 10^9"))
        };
        let each = sections.iter().map(|section| {
            let price = Price { input: amount(&section.input)?, output: amount(&section.output)? };
            Ok((Pattern::new(section.model.get_ref().trim()), price))
        });
        each.collect::<Result<_, _>>().map(Self)
    }

    /// By the longest pattern that matches, so that order does not matter.
    pub fn of(&self, model: Option<&str>) -> Result<Price, String> {
        let model = model.ok_or("it names no model")?;
        let matching = self.0.iter().filter(|(pattern, _)| pattern.matches(model));
        let found = matching.max_by_key(|(pattern, _)| (pattern.is_literal(), pattern.as_str().len()));
        found.map(|(_, price)| *price).ok_or_else(|| format!("no [[price]] is for the model `{model:.80}`"))
    }
}

const LIMITS: [&str; 5] = [
    "/max_tokens",
    "/max_completion_tokens",
    "/max_output_tokens",
    "/generationConfig/maxOutputTokens",
    "/generation_config/max_output_tokens",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Counted {
    Input,
    Output,
    Total,
}

/// No answer has two names for the same tokens.
const COUNTS: [(&str, Counted); 11] = [
    ("total_tokens", Total),
    ("prompt_tokens", Input),
    ("completion_tokens", Output),
    ("input_tokens", Input),
    ("cache_creation_input_tokens", Input),
    ("cache_read_input_tokens", Input),
    ("output_tokens", Output),
    ("promptTokenCount", Input),
    ("toolUsePromptTokenCount", Input),
    ("candidatesTokenCount", Output),
    ("thoughtsTokenCount", Output),
];
const USAGE_BYTES: usize = 8192;
const OPEN_ENDED: i64 = 32_768;
