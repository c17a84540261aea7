//! The API that shims call. A caller proves which pod it is; all else comes from the pod and from Slurm.

mod caller;
mod credentials;
mod outcome;
mod rate_limit;
mod reports;

use std::net::IpAddr;
use std::sync::Arc;

use common::api::protocol::{CREDENTIALS_PATH, OUTCOME_PATH, REPORT_PATH};
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use self::rate_limit::RateLimiter;
use super::inspection::Inspection;
use crate::context::Context;
use crate::http::{Handler, Rejection, Request, Response, Server, read_body, respond_json};
use crate::metrics::METRICS;

const LARGEST: usize = 16 << 10;

pub struct Shims {
    context: Arc<Context>,
    /// Generous, since all pods of a node may come from its address.
    by_address: RateLimiter<IpAddr>,
    by_pod: RateLimiter<String>,
    /// It shares the port, and so the certificate and the limit by address.
    inspection: Inspection,
}

impl Handler for Shims {
    /// So that the limit on connections is one on requests too.
    const KEEP_ALIVE: bool = false;

    fn admits(&self, peer: IpAddr) -> bool {
        let admitted = self.by_address.allows(peer, Instant::now());
        METRICS.shim_calls.of("dropped").inc_by((!admitted).into());
        admitted
    }

    async fn handle(&self, request: Request) -> Response {
        if let Some(answer) = self.inspection.route(&request).await {
            return answer.unwrap_or_else(Response::from);
        }
        let response = self.answer(request).await.unwrap_or_else(Response::from);
        METRICS.shim_calls.of(response.status().as_str()).inc();
        response
    }
}

impl Shims {
    pub fn new(context: Arc<Context>) -> Self {
        let (by_address, by_pod) = (RateLimiter::new(10.0, 100.0), RateLimiter::new(1.0, 20.0));
        Self {
            inspection: Inspection::new(context.clone()),
            context,
            by_address,
            by_pod,
        }
    }

    async fn answer(&self, request: Request) -> Result<Response, Rejection> {
        let path = request.uri().path().to_owned();
        if ![CREDENTIALS_PATH, OUTCOME_PATH, REPORT_PATH].contains(&path.as_str()) {
            return Err(Rejection::not_found());
        }
        let header = request
            .headers()
            .get(AUTHORIZATION)
            .and_then(|header| header.to_str().ok());
        let token = header
            .and_then(|header| header.strip_prefix("Bearer "))
            .unwrap_or_default()
            .to_owned();
        self.call(&path, token, &read_body(request, LARGEST).await?).await
    }

    /// Answers a call that has been read.
    pub async fn call(&self, path: &str, token: String, body: &[u8]) -> Result<Response, Rejection> {
        let caller = caller::identify(&self.context, token).await?;
        if !self.by_pod.allows(caller.uid.clone(), Instant::now()) {
            return Err(Rejection(
                StatusCode::TOO_MANY_REQUESTS,
                "this pod calls too often".into(),
            ));
        }
        let pod = caller.pod(&self.context).await?;
        Ok(match path {
            CREDENTIALS_PATH => respond_json(&credentials::issue(&self.context, &pod, parse(body)?).await?),
            OUTCOME_PATH => respond_json(&outcome::find(&self.context, &caller, pod).await?),
            _ => respond_json(&reports::handle(&self.context, &pod, parse(body)?).await?),
        })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Rejection> {
    serde_json::from_slice(body)
        .map_err(|cause| Rejection(StatusCode::BAD_REQUEST, format!("cannot read the call: {cause}")))
}

/// For what may work on the next try.
fn unavailable(cause: impl std::fmt::Display) -> Rejection {
    Rejection(StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}"))
}

pub async fn serve(server: Server, context: Arc<Context>) -> anyhow::Result<()> {
    let tls = context.serving.shims.acceptor()?;
    server.serve(Some(tls), Shims::new(context)).await;
    Ok(())
}
