//! Finds out which pod calls, from the pod's token.

use common::api::protocol::AUDIENCE;
use common::k8s::Pod;
use hyper::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::PostParams;

use super::unavailable;
use crate::context::Context;
use runtime::http::Rejection;

pub struct Caller {
    namespace: String,
    name: String,
    pub uid: String,
}

pub async fn identify(context: &Context, token: String) -> Result<Caller, Rejection> {
    let why = format!("this needs a live pod's token for the audience {AUDIENCE}");
    let unknown = Rejection(StatusCode::UNAUTHORIZED, why);
    if token.is_empty() {
        return Err(unknown);
    }
    let spec = TokenReviewSpec {
        audiences: Some(vec![AUDIENCE.to_owned()]),
        token: Some(token),
    };
    let review = TokenReview {
        spec,
        ..TokenReview::default()
    };
    let api = Api::all(context.client.clone());
    let answer = api.create(&PostParams::default(), &review).await.map_err(unavailable)?;
    answer.status.and_then(Caller::of).ok_or(unknown)
}

impl Caller {
    fn of(status: TokenReviewStatus) -> Option<Self> {
        let meant_for_us = status.audiences?.iter().any(|audience| audience == AUDIENCE);
        let user = status
            .user
            .filter(|_| status.authenticated == Some(true) && meant_for_us)?;
        let (account, extras) = (user.username?, user.extra?);
        let extra = |key: &str| extras.get(&format!("authentication.kubernetes.io/{key}"))?.first();
        let (namespace, _) = account.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Some(Self {
            namespace: namespace.to_owned(),
            name: extra("pod-name")?.clone(),
            uid: extra("pod-uid")?.clone(),
        })
    }

    /// Read afresh: whether the pod may still submit must not be decided from a cache.
    pub async fn pod(&self, context: &Context) -> Result<Pod, Rejection> {
        let api = Api::<core::Pod>::namespaced(context.client.clone(), &self.namespace);
        let pod = api.get_opt(&self.name).await.map_err(unavailable)?;
        let pod = pod
            .and_then(|pod| Pod::read_own(pod, context.namespace()))
            .filter(|pod| pod.uid == self.uid);
        pod.ok_or_else(|| Rejection(StatusCode::FORBIDDEN, "the token is not that of an injected pod".into()))
    }
}
