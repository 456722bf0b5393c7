//! The admin port.

use std::sync::Arc;

use http::{StatusCode, header};
use serde_json::json;

use super::server::{Handler, Listener, serve_connection};
use super::{Request, Response, problem};
use crate::gateway::Gateway;
use crate::pipeline::Caller;
use crate::refusal::Code;

pub(crate) struct Admin(Arc<Gateway>);

impl Admin {
    /// Keeps answering through a drain, so that `/ready` can say so.
    pub(crate) fn serve(listener: Listener, gateway: &Arc<Gateway>) -> anyhow::Result<()> {
        let admin = Arc::new(Self(Arc::clone(gateway)));
        tokio::spawn(
            listener.accept(move |tcp, peer| serve_connection(Box::new(tcp), peer, Arc::clone(&admin)))?,
        );
        Ok(())
    }

    /// Ready means that a call could be judged and recorded now. A halt does not change that.
    fn readiness(&self) -> Response {
        let gateway = &self.0;
        let causes = [
            (gateway.draining.is_cancelled(), "draining"),
            (gateway.watch.view().is_err(), "STORE_UNAVAILABLE"),
            (!gateway.ledger.is_available(), "LEDGER_UNAVAILABLE"),
        ];
        match causes.into_iter().find(|(applies, _)| *applies) {
            Some((_, cause)) => problem::json_response(
                StatusCode::SERVICE_UNAVAILABLE,
                &json!({ "status": "unready", "cause": cause }),
            ),
            None => problem::json_response(StatusCode::OK, &json!({ "status": "ready" })),
        }
    }
}

impl Handler for Admin {
    const OUTLASTS_DRAIN: bool = true;

    fn gateway(&self) -> &Arc<Gateway> {
        &self.0
    }

    async fn handle(self: Arc<Self>, request: Request, _: std::net::IpAddr) -> Response {
        let origin = request.headers().get(header::ORIGIN);
        let allowed = origin.filter(|origin| {
            self.0.environment.cors_origin.as_ref().is_some_and(|allowed| *origin == allowed)
        });
        let mut response = match request.uri().path() {
            "/health" => problem::json_response(StatusCode::OK, &json!({ "status": "ok" })),
            "/ready" => self.readiness(),
            "/metrics" => {
                let is_halted = self.0.watch.view().is_ok_and(|view| view.is_any_halted());
                let gauges = [
                    (
                        "ready",
                        "Whether a call could be judged and recorded now",
                        self.readiness().status().is_success().into(),
                    ),
                    ("halted", "Whether the kill switch is on for any agent", is_halted.into()),
                ];
                problem::with_body(
                    StatusCode::OK,
                    "application/openmetrics-text; version=1.0.0; charset=utf-8",
                    self.0.metrics.render(&gauges),
                )
            }
            _ if origin != allowed => {
                problem::respond(None, &Code::OriginDenied.because("this origin is not VEDA_API_CORS_ORIGIN"))
            }
            _ => problem::empty(StatusCode::NOT_FOUND),
        };
        response
            .headers_mut()
            .extend(allowed.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone())));
        response
    }

    fn suspect(&self) -> Option<Caller> {
        None
    }
}
