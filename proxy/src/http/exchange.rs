//! One request and its response.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{Method, StatusCode, Version, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use veda_policies::address::Reach;
use veda_policies::{Effect, Endpoint, Http, Scheme};

use super::download::is_grpc_error;
use super::normalise::{self, media_type, strip_hop};
use super::{Download, MAX_INSPECTED_BYTES, Request, Response, Upload, decode, problem, tunnel};
use crate::effects::api::reply_from_http;
use crate::gateway::Gateway;
use crate::mcp::inspect::{self, Inspection};
use crate::pipeline::{Answered, Caller, Completion, Intake, Permit, Pipeline, Tool, classify};
use crate::records::Outcome;
use crate::refusal::{Code, Refusal};
use crate::upstream::{Answer, Head, Io, Route, Upstream};
use crate::watch::Cutoff;

#[derive(Clone, Copy)]
pub(crate) enum Destination<'a> {
    /// The request has an absolute URL.
    InRequest,
    /// The request came through a `CONNECT` to here.
    Tunnel(Scheme, &'a Endpoint),
}

pub(crate) async fn run(
    gateway: &Arc<Gateway>,
    caller: Caller,
    destination: Destination<'_>,
    request: Request,
) -> Response {
    let (mut parts, body) = request.into_parts();
    let is_grpc =
        parts.version == Version::HTTP_2 && media_type(&parts.headers).starts_with("application/grpc");
    let is_npm =
        parts.headers.get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"npm/"));
    let upgrade = parts.extensions.remove::<OnUpgrade>();
    let mut upload = Upload::new(body, &parts.headers);
    let (mut intake, mut inspection) = (Intake::new(caller), None);
    intake.objection =
        describe(gateway, &mut intake, &mut parts, destination, &mut upload, &mut inspection).await.err();
    if intake.call.http.is_none() {
        intake.description = Some(problem::describe(&parts));
    }
    // HTTP/2 straight to the proxy says nothing of what the server speaks.
    let offers_h2 =
        parts.version == Version::HTTP_2 && (is_grpc || matches!(destination, Destination::Tunnel(..)));
    let mut delivery = Delivery::new(parts, upload, offers_h2, None);
    let _waiting = inspection.as_ref().and_then(|inspection| inspection.cancel_on_hangup(&mut delivery));
    let reply = Pipeline(Arc::clone(gateway)).submit(intake, delivery).await;
    let response = match (reply.result, inspection) {
        (result, Some(inspection)) => Box::pin(inspection.conclude(reply.call, result)).await,
        (Ok(Answered::Forwarded(answer, completion)), None) => relay(answer, completion, upgrade),
        (Ok(Answered::Planned), None) => problem::planned(reply.call),
        (Err(refusal), None) if is_grpc => problem::respond_grpc(&refusal),
        (Err(refusal), None) if is_npm => problem::respond_npm(reply.call, &refusal),
        (Err(refusal), None) => problem::respond(Some(reply.call), &refusal),
    };
    problem::identified(response, reply.call)
}

/// Normalises and classifies, reading as much of the body as that takes.
async fn describe(
    gateway: &Arc<Gateway>,
    intake: &mut Intake,
    parts: &mut Parts,
    destination: Destination<'_>,
    upload: &mut Upload,
    inspection: &mut Option<Box<Inspection>>,
) -> Result<(), Refusal> {
    let declared = read_declarations(intake, &parts.headers);
    let tunnel =
        if let Destination::Tunnel(scheme, endpoint) = destination { Some((scheme, endpoint)) } else { None };
    intake.call.http = Some(normalise::request(parts, tunnel)?);
    declared?;
    classify::http(intake)?;
    let needs = intake.caller.config.policy.needs(&intake.call);
    if inspect::may_be_mcp(gateway, intake, needs) {
        Box::pin(inspect::through_proxy(gateway, intake, needs, upload, inspection)).await?;
    }
    if !upload.is_empty() && intake.call.mcp.is_none() {
        let needs_args = needs.args || classify::needs_body(intake);
        let is_form = parts.method == Method::POST
            && intake.call.http.as_ref().is_some_and(|http| decode::is_form(&http.headers));
        let may_override = is_form
            && (upload.declared_length().is_some_and(|length| length <= 1 << 20)
                || (intake.caller.config.policy.denies_a_method(&intake.call)
                    && Box::pin(upload.hold_if_small()).await?.is_some()));
        if needs_args || may_override || intake.envelope.is_some() {
            Box::pin(read_body(intake, upload, needs_args)).await?;
        }
    }
    if intake.recognised.as_ref().is_some_and(|recognised| recognised.resource().is_some()) {
        Box::pin(hold_for_recipe(intake, upload)).await?;
    }
    intake.is_streamed = !upload.is_empty() && intake.raw_args.is_none() && intake.call.mcp.is_none();
    Ok(())
}

/// `Veda-Task` and `Veda-Handoff`.
pub(crate) fn read_declarations(intake: &mut Intake, headers: &http::HeaderMap) -> Result<(), Refusal> {
    for (name, value) in headers {
        match name.as_str() {
            "veda-task" => intake.name_task(std::str::from_utf8(value.as_bytes()).ok())?,
            "veda-handoff" => intake.present(value.as_bytes())?,
            _ => {}
        }
    }
    Ok(())
}

/// A recipe stamps the body, and compares what it asks for with what is read back.
async fn hold_for_recipe(intake: &mut Intake, upload: &mut Upload) -> Result<(), Refusal> {
    let body = upload.hold_if_small().await?;
    (intake.is_body_read, intake.raw_args) = (body.is_some(), body.filter(|body| !body.is_empty()));
    let is_document = intake.recognised.as_ref().is_some_and(|recognised| !recognised.stores_content());
    // Only for the record: no rule has asked for these, so one that cannot be read refuses nothing.
    if let (Some(http), Some(body), true, None) =
        (&intake.call.http, &intake.raw_args, is_document, intake.call.args.json())
    {
        intake.call.args = decode::decompress(&http.headers, body, MAX_INSPECTED_BYTES)
            .and_then(|body| decode::args(&http.headers, &body))
            .unwrap_or_default();
    }
    Ok(())
}

async fn read_body(intake: &mut Intake, upload: &mut Upload, needs_args: bool) -> Result<(), Refusal> {
    let body = upload.hold().await?;
    intake.raw_args = Some(body.clone()).filter(|body| !body.is_empty());
    let Some(http) = &mut intake.call.http else { return Ok(()) };
    if needs_args || decode::is_form(&http.headers) {
        let decoded = decode::decompress(&http.headers, &body, MAX_INSPECTED_BYTES)?;
        for method in decode::method_fields(&http.headers, &decoded) {
            normalise::override_method(http, &method)?;
        }
        if needs_args {
            intake.call.args = decode::args(&http.headers, &decoded)?;
        }
    }
    classify::http(intake)
}

/// A request, ready to be sent upstream.
pub(crate) struct Delivery {
    path_and_query: PathAndQuery,
    extensions: http::Extensions,
    upload: Upload,
    offers_h2: bool,
    /// For a wrapped server: the operator chose its URL, so the call that policy sees has none.
    wrapped: Option<Http>,
    /// For a protocol in which hanging up is how a client cancels.
    pub(crate) hung_up: Option<tokio_util::sync::CancellationToken>,
}

impl Delivery {
    pub(crate) fn new(parts: Parts, upload: Upload, offers_h2: bool, wrapped: Option<Http>) -> Self {
        let path_and_query =
            parts.uri.into_parts().path_and_query.unwrap_or_else(|| PathAndQuery::from_static("/"));
        Self { path_and_query, extensions: parts.extensions, upload, offers_h2, wrapped, hung_up: None }
    }

    /// Sends what is not a call to a wrapped server.
    pub(crate) async fn pass(
        mut self,
        gateway: &Gateway,
        upstream: &Upstream,
    ) -> Result<http::Response<Answer>, Refusal> {
        let http = self.wrapped.take().ok_or_else(no_destination)?;
        let route = upstream.route(&http.endpoint, Reach::Pinned, &gateway.watch.view()?.listeners).await?;
        self.send(upstream, &http, &route, None, false).await
    }

    async fn send(
        mut self,
        upstream: &Upstream,
        http: &Http,
        route: &Route,
        mut completion: Option<&mut Completion>,
        is_read: bool,
    ) -> Result<http::Response<Answer>, Refusal> {
        let has_body = !self.upload.is_empty();
        let payload = self.upload.payload(completion.as_deref_mut());
        let meter = completion.filter(|_| has_body).map(Completion::meter);
        let head = Head {
            scheme: http.scheme,
            endpoint: &http.endpoint,
            method: &http.method,
            path_and_query: &self.path_and_query,
            headers: &http.headers,
            extensions: Some(&self.extensions),
            offers_h2: self.offers_h2,
            is_repeatable: is_read && http.method.is_safe(),
        };
        upstream.send_in_time(route, &head, payload, meter.as_ref()).await
    }
}

impl Tool for Delivery {
    type Answer = http::Response<Answer>;

    async fn deliver(mut self, permit: Permit<'_>) -> Result<Self::Answer, Refusal> {
        let Permit { intake, route, effect, completion, edits, witness, .. } = permit;
        let (upstream, wrapped) = (&intake.caller.config.upstream, self.wrapped.take());
        let http = wrapped.as_ref().or(intake.call.http.as_ref()).ok_or_else(no_destination)?;

        let stamped = edits.headers.clone().map(|headers| Http { headers, ..http.clone() });
        let http = stamped.as_ref().unwrap_or(http);
        edits.body.clone().into_iter().for_each(|body| self.upload.replace(body));
        let pinned;
        let route = match route {
            Some(route) => route,
            None => {
                pinned = Box::pin(upstream.route(
                    &http.endpoint,
                    Reach::Pinned,
                    &completion.gateway.watch.view()?.listeners,
                ))
                .await?;
                &pinned
            }
        };
        let hung_up = self.hung_up.take();
        let mut response = tokio::select! {
            biased;
            sent = self.send(upstream, http, route, Some(completion), effect == Effect::Read) => sent?,
            Some(()) = async { hung_up.as_ref()?.cancelled().await; Some(()) } => return Err(Code::CallCancelled.because("the client hung up").after_sending()),
        };
        let status = response.status();
        if let Some(witness) = witness {
            let reading = tokio::time::timeout(
                Duration::from_secs(30),
                response.body_mut().read_ahead(MAX_WITNESSED_BYTES),
            );
            let body = Box::pin(reading).await.ok().flatten().unwrap_or_default();
            let body = decode::decompress(response.headers(), &body, MAX_WITNESSED_BYTES).unwrap_or_default();
            *witness = Some(reply_from_http(status, response.headers(), body.into_owned()));
        }
        completion.status = Some(status.as_u16());
        completion.outcome = if status.as_u16() >= 400 || is_grpc_error(response.headers()) {
            Outcome::Error
        } else {
            Outcome::Ok
        };
        Ok(response)
    }
}

fn no_destination() -> Refusal {
    Code::RequestInvalid.because("the request has no destination")
}

/// Streams an upstream response to the client.
pub(crate) fn relay(
    mut answer: http::Response<Answer>,
    completion: Completion,
    upgrade: Option<OnUpgrade>,
) -> Response {
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (answer.status(), upgrade) {
        let server = hyper::upgrade::on(&mut answer);
        tunnel::relay(
            client,
            async { Some(Box::new(TokioIo::new(server.await.ok()?)) as Box<dyn Io>) },
            None,
            completion,
        );
        return for_client(answer).map(|_| Download::default());
    }
    let mut response = for_client(answer).map(Download::upstream);
    if let Some(ruling) = &completion.ruling {
        let texts = [
            ("veda-verdict", Some(ruling.verdict().as_str())),
            ("veda-confidence", ruling.confidence().map(|confidence| confidence.as_str())),
        ];
        response.headers_mut().extend(texts.into_iter().filter_map(|(name, text)| {
            Some((http::HeaderName::from_static(name), http::HeaderValue::from_static(text?)))
        }));
    }
    response.body_mut().cutoff = Some(Cutoff::new(&completion.gateway.watch, &completion.agent));
    response.body_mut().completion = Some(completion);
    response
}

/// An upstream response, less what described the upstream connection.
pub(crate) fn for_client<B>(mut response: http::Response<B>) -> http::Response<B> {
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    strip_hop(headers, is_upgrade);
    // It would steer the client to HTTP/3, which goes round the proxy.
    headers.remove(header::ALT_SVC);
    if headers
        .get(header::TRANSFER_ENCODING)
        .is_some_and(|encoding| encoding.as_bytes().eq_ignore_ascii_case(b"chunked"))
    {
        headers.remove(header::TRANSFER_ENCODING);
    }
    response
}

/// An answer is read for the id of what was made. A longer one is relayed unread.
const MAX_WITNESSED_BYTES: usize = 8 << 20;
