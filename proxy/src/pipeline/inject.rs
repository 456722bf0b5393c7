//! `inject = true`: signs an agent's request in, and keeps the credential out of the answer.

use aws_sigv4::http_request::SignableBody;
use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use veda_policies::detect::spellings;

use super::Case;
use crate::refusal::{Code, Refusal};
use crate::upstream::Filter;

/// After the stamp, because a signature covers it.
pub(super) async fn inject(case: &mut Case) -> Result<(), Refusal> {
    let (intake, config) = (&case.intake, &case.intake.caller.config);
    let Some((http, credential)) =
        intake.call.http.as_ref().and_then(|http| Some((http, config.credentials.injected(http)?)))
    else {
        return Ok(());
    };
    let mut headers = case.edits.headers.take().unwrap_or_else(|| http.headers.clone());
    headers.remove(http::header::AUTHORIZATION);
    let declared = headers.get("x-amz-content-sha256").and_then(|digest| digest.to_str().ok());
    let body = match (case.edits.body.as_ref().or(intake.raw_args.as_ref()), declared) {
        (_, Some(kind)) if kind.starts_with("STREAMING-UNSIGNED") => {
            SignableBody::StreamingUnsignedPayloadTrailer
        }
        _ if intake.is_streamed || intake.call.mcp.is_some() => SignableBody::UnsignedPayload,
        (body, _) => SignableBody::Bytes(body.map_or(&[], |body| body)),
    };
    let url = http.url();
    let signing = credential.sign_in(&config.upstream, &http.method, &url, &mut headers, body);
    let secrets = signing
        .await
        .map_err(|cause| Code::UpstreamFailed.because(format!("the credential is not available: {cause}")))?;
    (case.edits.headers, case.edits.scrubber) = (Some(headers), Some(Box::new(Scrubber::new(&secrets))));
    Ok(())
}

/// Overwrites a credential with as many asterisks, so that every length stays true.
#[derive(Clone)]
pub(crate) struct Scrubber {
    spellings: Vec<Vec<u8>>,
    /// The end of the last piece, which may be the start of a spelling.
    held: BytesMut,
}

impl Scrubber {
    fn new(secrets: &[String]) -> Self {
        Self {
            spellings: secrets.iter().flat_map(|secret| spellings(secret.as_bytes())).collect(),
            held: BytesMut::new(),
        }
    }

    pub(crate) fn scrub_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            if self.overwrite(&mut bytes) {
                *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }

    fn overwrite(&self, text: &mut [u8]) -> bool {
        let places = |spelling: &'_ Vec<u8>| -> Vec<_> {
            memchr::memmem::find_iter(text, spelling).map(|start| start..start + spelling.len()).collect()
        };
        let found: Vec<_> = self.spellings.iter().flat_map(places).collect();
        found.iter().for_each(|place| text.get_mut(place.clone()).unwrap_or_default().fill(b'*'));
        !found.is_empty()
    }
}

impl Filter for Scrubber {
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(&piece);
        self.overwrite(&mut text);
        let may_go_on = |spelling: &Vec<u8>| {
            (1..spelling.len())
                .rev()
                .find(|length| spelling.get(..*length).is_some_and(|start| text.ends_with(start)))
        };
        let doubtful =
            self.spellings.iter().filter(|_| !is_last).filter_map(may_go_on).max().unwrap_or_default();
        self.held = text.split_off(text.len() - doubtful);
        text.freeze()
    }
}
