//! Reads a call, limits its rate, and passes it to its handler.

use std::sync::Arc;

use common::api::protocol::{CREDENTIALS_PATH, OUTCOME_PATH, REPORT_PATH, STOPPING_PATH};
use hyper::StatusCode;
use hyper::header::AUTHORIZATION;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{caller, credentials, outcome, reports};
use crate::context::Context;
use runtime::http::{RateLimiter, Rejection, Request, Response, read_body, respond_json};

const LARGEST: usize = 16 << 10;

pub struct Shims {
    context: Arc<Context>,
    by_pod: RateLimiter<String>,
}

impl Shims {
    pub fn new(context: Arc<Context>) -> Self {
        let by_pod = RateLimiter::new(1.0, 20.0);
        Self { context, by_pod }
    }

    pub async fn answer(&self, request: Request) -> Result<Response, Rejection> {
        let path = request.uri().path().to_owned();
        if ![CREDENTIALS_PATH, OUTCOME_PATH, REPORT_PATH, STOPPING_PATH].contains(&path.as_str()) {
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
            STOPPING_PATH => respond_json(&!pod.is_active()),
            _ => respond_json(&reports::handle(&self.context, &pod, parse(body)?).await?),
        })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Rejection> {
    serde_json::from_slice(body)
        .map_err(|cause| Rejection(StatusCode::BAD_REQUEST, format!("cannot read the call: {cause}")))
}
