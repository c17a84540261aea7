//! The route that the API server sends admission reviews to.

use std::sync::Arc;
use std::time::Duration;

use common::api::keys::Key;
use hyper::{Method, StatusCode};
use kube::Api;
use kube::api::{ApiResource, DynamicObject};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::admission::{self, AdmissionInputs, AdmissionRequest, Decision, Denial, NamespaceLimits, Review};
use crate::context::Context;
use crate::controllers::{accounting, minicluster};
use crate::http::{Handler, Rejection, Request, Response, Server, read_body, respond};
use crate::k8s::{GpuQuota, LimitRange};
use crate::metrics::{METRICS, Outcome};
use crate::podspec::operators::Owner;
use crate::rules::Rules;
use crate::tls::issue::AUTHORITY;

const MUTATE_PATH: &str = "/wh/mutating/injectsidecar";

const LARGEST: usize = 8 << 20;

/// A review above this size is worked on apart, one at a time, so that it holds up no other.
const LARGE: usize = 128 << 10;

/// Each takes most of a KiB once it is read, however short its text.
const MOST_OBJECTS: usize = 30_000;

const OWNER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Admission {
    context: Arc<Context>,
    large_turn: Semaphore,
}

impl Handler for Admission {
    async fn handle(&self, request: Request) -> Response {
        if (request.method(), request.uri().path()) != (&Method::POST, MUTATE_PATH) {
            return Rejection::not_found().into();
        }
        let began = std::time::Instant::now();
        let result = async { self.review(&read_body(request, LARGEST).await?).await }.await;
        METRICS.admission_time.observe(began.elapsed().as_secs_f64());
        result
            .inspect_err(|_| _ = METRICS.admissions.of(Outcome::Unreadable.into()).inc())
            .unwrap_or_else(Response::from)
    }
}

impl Admission {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            large_turn: Semaphore::new(1),
        }
    }

    pub async fn review(&self, body: &[u8]) -> Result<Response, Rejection> {
        let is_large = body.len() > LARGE;
        let _turn = if is_large {
            Some(self.large_turn.acquire().await)
        } else {
            None
        };
        let unreadable = |cause| Rejection(StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {cause}"));
        if is_large && let Some(refusal) = blocking_if(true, || refuse_unread(body)).map_err(unreadable)? {
            return Ok(refusal);
        }
        let Review { request: mut review } =
            blocking_if(is_large, || serde_json::from_slice(body)).map_err(unreadable)?;
        if let Some((owner, is_needed)) = admission::owner_to_read(&review) {
            match read_owner(&self.context, &review.namespace, &owner).await {
                Ok(object) => review.owner = object,
                Err(error) if is_needed => {
                    let (Owner { plural, name, .. }, key) = (owner, Key::GangSize.qualified());
                    let why = format!(
                        "cannot read {plural}/{name} for the size of the gang: {error:#}. Try again, or set {key}"
                    );
                    return Ok(refuse(Denial::Unservable(why), &review.uid));
                }
                Err(_) => {}
            }
        }
        let warnings = match minicluster::review(&self.context, &review).await {
            Ok(warnings) => warnings,
            Err(denial) => return Ok(refuse(denial, &review.uid)),
        };
        let rules = self
            .context
            .rules
            .for_namespace(&review.namespace, &self.context.state.now())
            .await;
        blocking_if(is_large, || answer(&self.context, review, rules, warnings))
    }
}

/// Null if it does not exist.
async fn read_owner(context: &Context, namespace: &str, owner: &Owner) -> anyhow::Result<Value> {
    let resource = ApiResource {
        group: owner.api_version.split('/').next().unwrap_or_default().to_owned(),
        version: String::new(),
        api_version: owner.api_version.to_owned(),
        kind: String::new(),
        plural: owner.plural.to_owned(),
    };
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &resource);
    let found = tokio::time::timeout(OWNER_TIMEOUT, api.get(&owner.name)).await?;
    match found {
        // With no CRD, the answer is plain text and has no reason.
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Value::Null),
        found => Ok(found?.data),
    }
}

/// The answer to a review with too many objects to hold in memory.
fn refuse_unread(body: &[u8]) -> serde_json::Result<Option<Response>> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Uid,
    }
    #[derive(Deserialize)]
    struct Uid {
        uid: String,
    }
    // An empty object costs nothing.
    let objects = body
        .windows(2)
        .filter(|pair| pair[0] == b'{' && pair[1] != b'}' && pair[1] != b'\\')
        .count();
    if objects <= MOST_OBJECTS {
        return Ok(None);
    }
    let problem = format!("the request holds {objects} JSON objects, and the limit is {MOST_OBJECTS}: make it smaller");
    let uid = serde_json::from_slice::<Envelope>(body)?.request.uid;
    Ok(Some(refuse(Denial::Invalid(problem), &uid)))
}

fn refuse(denial: Denial, uid: &str) -> Response {
    let (result, warnings) = (Err(denial), Vec::new());
    conclude(Decision { result, warnings }, uid)
}

fn conclude(decision: Decision, uid: &str) -> Response {
    METRICS.admissions.of(decision.kind().into()).inc();
    respond(StatusCode::OK, "application/json", decision.into_review(uid))
}

fn blocking_if<T>(is_slow: bool, work: impl FnOnce() -> T) -> T {
    if is_slow {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

fn answer(
    context: &Context,
    review: AdmissionRequest,
    rules: Option<Rules>,
    warnings: Vec<String>,
) -> Result<Response, Rejection> {
    let (state, nodes, snapshot) = (context.state.now(), context.nodes.now(), context.slurm.cache.current());
    let (Some(authority), Some(nodes), Some(rules), Some(ranges), Some(quotas)) = (
        state.get(AUTHORITY),
        nodes,
        rules,
        context.limit_ranges.now(),
        context.quotas.now(),
    ) else {
        return Err(Rejection(
            StatusCode::SERVICE_UNAVAILABLE,
            "this replica is still starting".into(),
        ));
    };
    let inputs = AdmissionInputs {
        settings: &context.settings,
        own_namespace: context.namespace(),
        authority,
        picture: snapshot.as_ref().map(|snapshot| &snapshot.info),
        kill_wait_seconds: context
            .slurm
            .cache
            .last()
            .map(|snapshot| snapshot.config.kill_wait_seconds),
        nodes: &nodes,
        rules: &rules,
    };
    let mut decision = accounting::review(context, &review).unwrap_or_else(|| {
        let limits = NamespaceLimits {
            range: LimitRange::of_namespace(&ranges, &review.namespace),
            quotas: GpuQuota::of_namespace(&quotas, &review.namespace),
        };
        admission::decide_within(&limits, &review, &inputs)
    });
    decision.warnings.extend(warnings);
    if let Err(Denial::Unservable(_)) = decision.result {
        // If the partition or node is new, the user's next try finds it.
        context.slurm.cache.refresh_all();
    }
    tracing::debug!(
        kind = review.kind.kind,
        namespace = review.namespace,
        outcome = <&str>::from(decision.kind()),
        "Reviewed"
    );
    Ok(conclude(decision, &review.uid))
}

pub async fn serve(server: Server, context: Arc<Context>) -> anyhow::Result<()> {
    let tls = context.serving.admission.acceptor()?;
    server.serve(Some(tls), Admission::new(context)).await;
    Ok(())
}
