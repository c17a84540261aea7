//! `/healthz`, `/readyz` and the metrics.

use std::sync::Arc;

use common::callers::Limits;
use hyper::StatusCode;
use runtime::http::{Handler, Rejection, Request, Response, respond};
use runtime::metrics::METRICS;
use runtime::readiness::Readiness;

pub struct Health {
    pub readiness: Arc<Readiness>,
    pub metrics_path: String,
}

impl Handler for Health {
    const LIMITS: Limits = Limits {
        connections: 256,
        bytes: 4 << 20,
    };

    async fn handle(&self, request: Request) -> Response {
        const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        let waits = self.readiness.waits();
        match request.uri().path() {
            "/readyz" if !waits.is_empty() => Rejection(StatusCode::SERVICE_UNAVAILABLE, waits.join("\n")).into(),
            "/healthz" | "/readyz" => respond(StatusCode::OK, "text/plain", "ok\n"),
            path if path == self.metrics_path => {
                METRICS.ready.set(waits.is_empty().into());
                respond(StatusCode::OK, OPEN_METRICS, METRICS.render().unwrap_or_default())
            }
            _ => Rejection::not_found().into(),
        }
    }
}
