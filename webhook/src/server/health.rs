//! `/healthz`, `/readyz` and the metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::StatusCode;
use parking_lot::Mutex;

use super::{Handler, Rejection, Request, Response, Server, respond};
use crate::metrics::METRICS;

/// What the replica waits for, by subject.
#[derive(Debug)]
pub struct Readiness(Mutex<BTreeMap<&'static str, String>>);

impl Default for Readiness {
    fn default() -> Self {
        Self(Mutex::new([(Self::START, Self::UNCHECKED.to_owned())].into()))
    }
}

impl Readiness {
    pub const START: &str = "kubernetes";
    const UNCHECKED: &str = "not checked yet";

    pub fn expect(&self, subjects: &[&'static str]) {
        self.0.lock().extend(subjects.iter().map(|subject| (*subject, Self::UNCHECKED.to_owned())));
    }

    /// Logs each change, since a probe's body is easy to miss.
    pub fn set(&self, subject: &'static str, state: Result<(), String>) {
        let mut waits = self.0.lock();
        match state {
            Ok(()) if waits.remove(subject).is_some() && waits.is_empty() => tracing::info!("Ready"),
            Err(why) if waits.get(subject) != Some(&why) => {
                tracing::warn!("Not ready: {why}");
                waits.insert(subject, why);
            }
            _ => {}
        }
    }

    fn waits(&self) -> Vec<String> {
        self.0.lock().iter().map(|(subject, why)| format!("{subject}: {why}")).collect()
    }
}

struct Health {
    readiness: Arc<Readiness>,
    metrics_path: String,
}

impl Handler for Health {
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

pub async fn serve(server: Server, readiness: Arc<Readiness>, metrics_path: String) {
    server.serve(None, Health { readiness, metrics_path }).await;
}
