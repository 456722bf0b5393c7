//! Puts an upstream's answer through what its call asks for. It stays a stream wherever it can.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Response, header};

use super::normalise::{media_type, tokens};
use super::{MAX_INSPECTED_BYTES, decode};
use crate::pipeline::{Governor, Oversight};
use crate::refusal::{Code, Refusal};
use crate::upstream::{Answer, Filter};

pub(super) async fn oversee(response: &mut Response<Answer>, oversight: Oversight) -> Result<(), Refusal> {
    let must_read = oversight.must_read();
    let Oversight { scrubber, usage, governor } = oversight;
    if let Some(scrubber) = &scrubber {
        scrubber.scrub_headers(response.headers_mut());
    }
    if http_body::Body::is_end_stream(response.body()) {
        return Ok(());
    }
    // It was asked for plain, and some servers compress all the same.
    if must_read && is_encoded(response.headers()) {
        let body = Box::pin(whole(response)).await?;
        let plain = decode::decompress(response.headers(), &body, MAX_INSPECTED_BYTES)
            .map_err(unreadable)?
            .into_owned();
        response.headers_mut().remove(header::CONTENT_ENCODING);
        replace(response, plain.into());
    }
    scrubber.into_iter().for_each(|scrubber| response.body_mut().add_filter(scrubber));
    usage.into_iter().for_each(|usage| response.body_mut().add_filter(usage));
    let Some(governor) = governor else { return Ok(()) };
    let kind = media_type(response.headers());
    if kind == "text/event-stream" || kind.ends_with("ndjson") {
        if governor.may_change() {
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
        if !is_encoded(response.headers()) {
            response.body_mut().add_filter(Box::new(EachLine { governor, line: BytesMut::new() }));
        }
    } else if governor.may_change() {
        let body = Box::pin(whole(response)).await?;
        let text = String::from_utf8_lossy(&body);
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        let edited = Box::pin(governor.review(&text, is_json)).await?;
        replace(response, edited.map_or(body.clone(), Bytes::from));
    } else if kind.is_empty() || kind.starts_with("text/") || kind.contains("json") || kind.contains("xml") {
        let encoding = response.headers().get(header::CONTENT_ENCODING).cloned();
        let encoding = encoding.map(|encoding| HeaderMap::from_iter([(header::CONTENT_ENCODING, encoding)]));
        response.body_mut().add_filter(Box::new(Glance {
            governor: Some(governor),
            encoding,
            start: Vec::new(),
        }));
    }
    Ok(())
}

/// Looks at the start of a document as it passes.
struct Glance {
    governor: Option<Governor>,
    encoding: Option<HeaderMap>,
    start: Vec<u8>,
}

impl Filter for Glance {
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        let is_whole = is_last && self.start.is_empty();
        if self.governor.is_some() && !is_whole {
            self.start.extend_from_slice(&piece);
        }
        if let Some(governor) = self.governor.take_if(|_| is_last || self.start.len() >= MAX_GLANCED_BYTES) {
            let start = std::mem::take(&mut self.start);
            let text = if is_whole { &piece[..] } else { &start };
            match &self.encoding {
                Some(headers) => governor.watch(&decode::decompress_start(headers, text, MAX_GLANCED_BYTES)),
                None => governor.watch(text),
            };
        }
        piece
    }
}

/// Governs a stream of events a line at a time. A line that a rule refuses is replaced by the refusal.
struct EachLine {
    governor: Governor,
    line: BytesMut,
}

impl Filter for EachLine {
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        if !self.governor.may_change() {
            self.governor.watch(&piece);
            return piece;
        }
        self.line.extend_from_slice(&piece);
        let unfinished =
            memchr::memrchr2(b'\n', b'\r', &piece).map_or(self.line.len(), |end| piece.len() - end - 1);
        let unfinished = if is_last || unfinished > MAX_INSPECTED_BYTES { 0 } else { unfinished };
        let lines = self.line.split_to(self.line.len() - unfinished);
        let govern = |line: &str| {
            let text = line.strip_prefix("data:").unwrap_or(line).trim();
            let edited = self.governor.review_now(text, decode::could_be_json(text.as_bytes()));
            match edited.unwrap_or_else(|refusal| {
                Some(serde_json::json!({ "error": refusal.to_string() }).to_string())
            }) {
                Some(edited) => line.replacen(text, &edited.replace('\n', " "), 1),
                None => line.to_owned(),
            }
        };
        String::from_utf8_lossy(&lines).split_inclusive(['\n', '\r']).map(govern).collect::<String>().into()
    }

    fn keeps_length(&self) -> bool {
        !self.governor.may_change()
    }
}

async fn whole(response: &mut Response<Answer>) -> Result<Bytes, Refusal> {
    use http_body_util::{BodyExt, Limited};
    let collected = Limited::new(response.body_mut(), MAX_INSPECTED_BYTES).collect().await;
    let cause = |error| {
        Code::UpstreamFailed.because(format!("an answer that must be read is at most 32 MiB: {error}"))
    };
    collected.map(|body| body.to_bytes()).map_err(|error| cause(error).after_sending())
}

fn replace(response: &mut Response<Answer>, body: Bytes) {
    response.headers_mut().remove(header::TRANSFER_ENCODING);
    response.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
    response.body_mut().replace(body);
}

fn is_encoded(headers: &HeaderMap) -> bool {
    tokens(headers, &header::CONTENT_ENCODING).any(|encoding| encoding != "identity")
}

fn unreadable(refusal: Refusal) -> Refusal {
    Code::UpstreamFailed.because(refusal.detail).after_sending()
}

const MAX_GLANCED_BYTES: usize = 256 << 10;
