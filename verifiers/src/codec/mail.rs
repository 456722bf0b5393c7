//! Mail messages.

use base64::Engine;
use base64::engine::general_purpose::{URL_SAFE, URL_SAFE_NO_PAD_INDIFFERENT};
use mail_parser::{Address, MessageParser, MimeHeaders};
use serde_json::{Value, json};

use crate::{marker, sha256};

/// Addresses are sorted and in lower case, and the text has Unix line ends.
pub fn parse(message: &[u8]) -> Option<Value> {
    let message = MessageParser::new().parse(message)?;
    let addresses = |headers: &mut dyn Iterator<Item = &Address<'_>>| {
        let mut all: Vec<_> = headers
            .flat_map(Address::iter)
            .filter_map(|address| Some(address.address()?.to_lowercase()))
            .collect();
        all.sort();
        all
    };
    let markers =
        message.headers().iter().filter(|header| header.name().eq_ignore_ascii_case(marker::HEADER));
    let attachments = message
        .attachments()
        .map(|part| json!({ "name": part.attachment_name(), "sha256": sha256(part.contents()) }));
    Some(json!({
        "from": addresses(&mut message.from().into_iter()),
        "to": addresses(&mut message.all_to()),
        "cc": addresses(&mut message.all_cc()),
        "bcc": addresses(&mut message.all_bcc()),
        "subject": message.subject().unwrap_or_default(),
        "text": message.body_text(0).unwrap_or_default().replace("\r\n", "\n").trim(),
        "attachments": attachments.collect::<Vec<_>>(),
        "marker": markers.filter_map(|header| header.value().as_text()).collect::<Vec<_>>().join(" "),
    }))
}

pub(crate) fn decode(base64: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD_INDIFFERENT
        .decode(base64.split_whitespace().collect::<String>().replace('+', "-").replace('/', "_"))
        .ok()
}

pub(crate) fn encode(message: &[u8]) -> String {
    URL_SAFE.encode(message)
}

/// Adds the marker as the first header, with the message's own line end.
pub(crate) fn stamp(message: &[u8], marker: &str) -> Vec<u8> {
    [format!("{}: {marker}{}", marker::HEADER, line_end(message)).as_bytes(), message].concat()
}

pub(super) fn line_end(text: &[u8]) -> &'static str {
    if text.split(|byte| *byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r")) {
        "\r\n"
    } else {
        "\n"
    }
}
