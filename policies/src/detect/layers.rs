//! The texts inside a text: under percent-encoding, JSON escapes and base64, and those inside them.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use percent_encoding::percent_decode;

/// Shows `visit` each layer, and under how many base64 encodings it lay. The work is linear in the text.
pub(super) fn peel(text: &[u8], visit: &mut dyn FnMut(&[u8], u8)) {
    peel_under(text, 0, visit);
}

fn peel_under(text: &[u8], encodings: u8, visit: &mut dyn FnMut(&[u8], u8)) {
    let mut text = Cow::Borrowed(text);
    visit(&text, encodings);
    for _ in 0..MAX_DEPTH {
        let Some(plainer) = unescape(&text) else { break };
        text = plainer.into();
        visit(&text, encodings);
    }
    if encodings < MAX_DEPTH {
        for run in base64_runs(&text) {
            let digits: Vec<u8> = run.iter().filter_map(standard_digit).collect();
            // A run may start with the end of a path or a word, so its groups of four may start anywhere.
            let alignments =
                (0..4).filter_map(|skipped| digits.get(skipped..)).filter(|digits| has_text(digits));
            for decoded in alignments.take(2).filter_map(decode) {
                peel_under(&decoded, encodings + 1, visit);
            }
        }
    }
}

/// Takes off one layer of JSON's escapes and of percent-encoding, if there is any.
fn unescape(text: &[u8]) -> Option<Vec<u8>> {
    memchr::memchr2(b'%', b'\\', text)?;
    let plainer: Cow<'_, [u8]> = match without_json_escapes(text) {
        Cow::Borrowed(text) => percent_decode(text).into(),
        Cow::Owned(text) => Cow::<[u8]>::from(percent_decode(&text)).into_owned().into(),
    };
    (plainer.len() < text.len()).then(|| plainer.into_owned())
}

/// Works on any piece of a document, which a JSON parser would not.
pub(super) fn without_json_escapes(mut rest: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b'\\', rest).is_none() {
        return rest.into();
    }
    let mut plain = Vec::with_capacity(rest.len());
    while let Some((before, escape)) = memchr::memchr(b'\\', rest).and_then(|at| rest.split_at_checked(at)) {
        plain.extend_from_slice(before);
        let unit = |at: usize| {
            let digits = escape.get(at..at + 6)?.strip_prefix(b"\\u")?;
            u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
        };
        let (letter, length) = match escape.get(1) {
            Some(b'n') => ('\n', 2),
            Some(b'r') => ('\r', 2),
            Some(b't') => ('\t', 2),
            Some(same @ (b'"' | b'/' | b'\\')) => (char::from(*same), 2),
            _ => match char::decode_utf16([unit(0), unit(6)].into_iter().map_while(|unit| unit)).next() {
                Some(Ok(letter)) => (letter, 6 * letter.len_utf16()),
                _ => ('\\', 1),
            },
        };
        plain.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
        rest = escape.get(length..).unwrap_or_default();
    }
    plain.extend_from_slice(rest);
    plain.into()
}

/// Looks from the far end of each window, so that prose is passed over in strides.
fn base64_runs(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_other = |byte: &u8| DIGITS.get(usize::from(*byte)) == Some(&0);
    std::iter::from_fn(move || {
        while let Some(other) = rest.get(..SHORTEST_RUN)?.iter().rposition(is_other) {
            rest = rest.get(other + 1..)?;
        }
        let (run, after) = rest.split_at(rest.iter().position(is_other).unwrap_or(rest.len()));
        rest = after;
        Some(run)
    })
    .filter(|run| samples(run).any(|sample| (0..4).any(|skipped| is_text(sample, skipped))))
}

fn samples(run: &[u8]) -> impl Iterator<Item = &[u8]> {
    // Every so often, and at the end; each starts at a multiple of four.
    let last = run.len().saturating_sub(SAMPLE + 4) / 4 * 4;
    let stride = (run.len() / 64).max(SAMPLE) / 4 * 4;
    (0..last).step_by(stride).chain([last]).filter_map(|start| run.get(start..))
}

fn has_text(digits: &[u8]) -> bool {
    samples(digits).any(|sample| is_text(sample, 0))
}

/// Whether the start of `sample` decodes to printable ASCII, as an image or a digest does not.
fn is_text(sample: &[u8], skipped: usize) -> bool {
    let (mut digits, mut decoded) = ([0; SAMPLE], [0; SAMPLE]);
    let mut found = sample.iter().filter_map(standard_digit).skip(skipped);
    // A group that starts with any other digit has a first byte past ASCII.
    let may_be_ascii =
        |index: usize, digit: &u8| !index.is_multiple_of(4) || matches!(digit, b'A'..=b'Z' | b'a'..=b'f');
    digits.iter_mut().enumerate().all(|(index, slot)| {
        found.next().filter(|digit| may_be_ascii(index, digit)).map(|digit| *slot = digit).is_some()
    }) && LENIENT.decode_slice(digits, &mut decoded).is_ok_and(|length| {
        decoded.iter().take(length).all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
    })
}

fn decode(digits: &[u8]) -> Option<Vec<u8>> {
    LENIENT.decode(digits.get(..digits.len() - usize::from(digits.len() % 4 == 1))?).ok()
}

fn standard_digit(byte: &u8) -> Option<u8> {
    DIGITS.get(usize::from(*byte)).copied().filter(|digit| *digit > b' ')
}

/// The ways in which a server may write a secret back, but for escapes: plain, and within any base64 text.
pub fn spellings(secret: &[u8]) -> Vec<Vec<u8>> {
    let mut all = vec![secret.to_vec()];
    // Only whole groups of three bytes are spelled the same whatever is around them.
    for part in (0..3).filter_map(|skipped| secret.get(skipped..)) {
        let encoded = LENIENT.encode(part.get(..part.len() / 3 * 3).unwrap_or_default());
        all.extend([encoded.replace('+', "-").replace('/', "_").into(), encoded.into()]);
    }
    all.retain(|spelling| spelling.len() >= secret.len().clamp(1, 8));
    all.sort_unstable();
    all.dedup();
    all
}

/// Each byte as a digit of standard base64; itself for a line end, which a run may hold; else zero.
static DIGITS: [u8; 256] = {
    let (mut digits, mut byte) = ([0; 256], 0_u8);
    #[expect(clippy::indexing_slicing, reason = "evaluated at compile time")]
    while byte < 128 {
        digits[byte as usize] = match byte {
            b'-' => b'+',
            b'_' => b'/',
            b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'+' | b'/' | b'\r' | b'\n' => byte,
            _ => 0,
        };
        byte += 1;
    }
    digits
};

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const MAX_DEPTH: u8 = 3;
const SHORTEST_RUN: usize = 15;
const SAMPLE: usize = 12;
