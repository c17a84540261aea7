//! What `kubectl slurm` asks, through the API server's proxy.
//!
//! The proxy does not say who calls, and any pod can reach this port. So each question has a service account with no
//! rights, and RBAC decides who may make a token of it. For a namespace's history it is any of that namespace's. The
//! caller's own credentials never come here.

pub mod checkup;
mod gpu_option;
mod history;
pub mod nodes;
mod throttle;

use std::borrow::Cow;
use std::sync::Arc;

use common::api::inspection::{AUDIENCE, Checkup, ENROLL_PATH, NodeView, Question, TOKEN_HEADER};
use common::units::is_login_name;
use hyper::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::Api;
use kube::api::PostParams;
use runtime::http::{Rejection, Request, Response, respond_json};

use self::history::Histories;
use self::throttle::{PAUSE, Throttled};
use crate::context::Context;

pub struct Inspection {
    context: Arc<Context>,
    nodes: Throttled<Result<Vec<NodeView>, String>>,
    checkup: Throttled<Checkup>,
    histories: Histories,
}

impl Inspection {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            nodes: Throttled::new(PAUSE),
            checkup: Throttled::new(PAUSE),
            histories: Histories::default(),
        }
    }

    /// Nothing if the request is for another API.
    pub(crate) async fn route(&self, request: &Request) -> Option<Result<Response, Rejection>> {
        Some(match request.uri().path() {
            ENROLL_PATH => self.enroll(request).await,
            common::api::history::PATH => self.history(request).await,
            path => self.answer(Question::at(path)?, request).await,
        })
    }

    pub async fn answer(&self, question: Question, request: &Request) -> Result<Response, Rejection> {
        if !is_open_to(question, self.review(request).await?, self.context.namespace()) {
            return Err(needs_token(&format!("the service account {}", question.account())));
        }
        let context = self.context.clone();
        match question {
            Question::Nodes => {
                let list = async move {
                    nodes::list(&context.client, &context.slurm, &context.nodes)
                        .await
                        .map_err(|why| format!("{why:#}"))
                };
                let nodes = self.nodes.fresh(list).await.map_err(unavailable)?;
                Ok(respond_json(nodes.as_ref().as_ref().map_err(unavailable)?))
            }
            Question::Checkup => {
                let checkup = self.checkup.fresh(async move { checkup::examine(&context).await });
                Ok(respond_json(&checkup.await.map_err(unavailable)?))
            }
        }
    }

    async fn enroll(&self, request: &Request) -> Result<Response, Rejection> {
        let owners = &self.context.slurm.owners;
        if let Some(user) = parameter(request, "user").filter(|user| is_login_name(user)) {
            owners.expect_enrolment(&user).await.map_err(unavailable)?;
        }
        let key = owners.authority().await.map_err(unavailable)?;
        Ok(respond_json(&key.public_key().to_openssh().map_err(unavailable)?))
    }

    async fn history(&self, request: &Request) -> Result<Response, Rejection> {
        let account = service_account(self.review(request).await?);
        let (namespace, _) = account.ok_or_else(|| needs_token("one of the namespace's service accounts"))?;
        let since = parameter(request, "since").and_then(|since| since.parse().ok());
        let since = since.ok_or(Rejection(
            StatusCode::BAD_REQUEST,
            "`since` must be seconds since 1970".into(),
        ))?;
        let history = self.histories.of(&self.context, &namespace, since).await;
        Ok(respond_json(&history.map_err(unavailable)?))
    }

    async fn review(&self, request: &Request) -> Result<TokenReviewStatus, Rejection> {
        let token = request
            .headers()
            .get(TOKEN_HEADER)
            .and_then(|token| token.to_str().ok());
        let Some(token) = token.filter(|token| !token.is_empty()) else {
            return Ok(TokenReviewStatus::default());
        };
        let spec = TokenReviewSpec {
            audiences: Some(vec![AUDIENCE.to_owned()]),
            token: Some(token.to_owned()),
        };
        let review = TokenReview {
            spec,
            ..TokenReview::default()
        };
        let answer = Api::all(self.context.client.clone())
            .create(&PostParams::default(), &review)
            .await;
        Ok(answer.map_err(unavailable)?.status.unwrap_or_default())
    }
}

fn parameter<'a>(request: &'a Request, name: &str) -> Option<Cow<'a, str>> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value)
}

fn needs_token(whose: &str) -> Rejection {
    Rejection(
        StatusCode::FORBIDDEN,
        format!("this needs a token of {whose}: use `kubectl slurm`"),
    )
}

fn unavailable(cause: impl std::fmt::Display) -> Rejection {
    Rejection(StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}"))
}

/// The namespace and the name of the account whose token, made for us, the caller has shown.
fn service_account(caller: TokenReviewStatus) -> Option<(String, String)> {
    let is_for_us = caller.audiences.iter().flatten().any(|audience| audience == AUDIENCE);
    let user = caller
        .user
        .filter(|_| is_for_us && caller.authenticated == Some(true))?
        .username?;
    let (namespace, name) = user.strip_prefix("system:serviceaccount:")?.split_once(':')?;
    Some((namespace.to_owned(), name.to_owned()))
}

fn is_open_to(question: Question, caller: TokenReviewStatus, namespace: &str) -> bool {
    service_account(caller).is_some_and(|account| (&*account.0, &*account.1) == (namespace, question.account()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_questions_own_account_and_audience_may_ask() {
        let may_ask = |authenticated: bool, audience: &str, account: &str| {
            let user = json!({ "username": format!("system:serviceaccount:{account}") });
            let status = json!({ "authenticated": authenticated, "audiences": [audience], "user": user });
            is_open_to(Question::Nodes, serde_json::from_value(status).unwrap(), "ours")
        };
        assert!(may_ask(true, AUDIENCE, "ours:k8s-slurm-injector-viewer"));
        assert!(!may_ask(false, AUDIENCE, "ours:k8s-slurm-injector-viewer"));
        assert!(!may_ask(
            true,
            common::api::protocol::AUDIENCE,
            "ours:k8s-slurm-injector-viewer"
        ));
        assert!(!may_ask(true, AUDIENCE, "tenant:k8s-slurm-injector-viewer"));
        assert!(!may_ask(true, AUDIENCE, "ours:k8s-slurm-injector-doctor"));
    }
}
