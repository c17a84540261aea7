//! The route that the API server sends admission reviews to.

use std::sync::Arc;
use std::task::Poll;

use admission::rules::Rules;
use admission::{AdmissionInputs, AdmissionRequest, Decision, Denial, GpuQuota, LimitRange, NamespaceLimits, Review};
use common::api::keys::Key;
use common::api::request::Request as JobRequest;
use common::callers::Limits;
use futures::future::OptionFuture;
use hyper::{Method, StatusCode};
use runtime::http::{Handler, Rejection, Request, Response, Seat, Server, read_body, respond};
use runtime::metrics::{METRICS, ReviewResult};
use runtime::tls::issue::AUTHORITY;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::test_submission::TestSubmissions;
use super::weight::Weight;
use crate::context::Context;

const MUTATE_PATH: &str = "/wh/mutating/injectsidecar";

const LARGEST: usize = 8 << 20;

/// A review that takes more than this once parsed is worked on apart, one at a time, so that it holds up no other.
const HEAVY: usize = 1 << 20;
/// A review of this length counts as heavy, since even weighing it would hold up others.
const LONG: usize = 128 << 10;

pub struct Admission {
    context: Arc<Context>,
    heavy_turn: Semaphore,
    tests: TestSubmissions,
}

impl Handler for Admission {
    const LIMITS: Limits = Limits {
        connections: 512,
        bytes: 6 * LARGEST,
    };

    async fn handle(&self, request: Request) -> Response {
        if (request.method(), request.uri().path()) != (&Method::POST, MUTATE_PATH) {
            return Rejection::not_found().into();
        }
        let began = std::time::Instant::now();
        let seat = request.extensions().get::<Arc<Seat>>().cloned();
        let result = async { self.review_for(seat, &read_body(request, LARGEST).await?).await }.await;
        METRICS.admission_time.observe(began.elapsed().as_secs_f64());
        result
            .inspect_err(|_| _ = METRICS.admissions.of(ReviewResult::Unreadable.into()).inc())
            .unwrap_or_else(Response::from)
    }
}

impl Admission {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            heavy_turn: Semaphore::new(1),
            tests: TestSubmissions::new(),
        }
    }

    pub async fn review(&self, body: &[u8]) -> Result<Response, Rejection> {
        self.review_for(None, body).await
    }

    async fn review_for(&self, seat: Option<Arc<Seat>>, body: &[u8]) -> Result<Response, Rejection> {
        let weight = (body.len() <= LONG).then(|| Weight::of(body));
        let is_heavy = weight.as_ref().is_none_or(|weight| weight.bytes() > HEAVY);
        let take_turn = || OptionFuture::from(is_heavy.then(|| self.heavy_turn.acquire()));
        let turn = take_turn().await;
        let weight = weight.unwrap_or_else(|| blocking_if(true, || Weight::of(body)));
        let unreadable = |cause| Rejection(StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {cause}"));
        if let Some(excess) = weight.excess() {
            let uid = blocking_if(is_heavy, || uid_of(body)).map_err(unreadable)?;
            return Ok(refuse(Denial::Invalid(excess), &uid));
        }
        let Review { request: review } = blocking_if(is_heavy, || serde_json::from_slice(body)).map_err(unreadable)?;
        let (uid, namespace) = (review.uid.clone(), review.namespace.clone());
        let mut lookup = std::pin::pin!(self.look_up(review));
        let (found, turn) = match futures::poll!(&mut lookup) {
            Poll::Ready(found) => (found, turn),
            // A caller can make this last seconds. Meanwhile the parsed review counts against it, and others go on.
            Poll::Pending => {
                let _charge = seat.map(|seat| seat.charge(weight.bytes()));
                drop(turn);
                (lookup.await, take_turn().await)
            }
        };
        let (decision, to_test) = match found {
            Ok(found) => blocking_if(is_heavy, || decide(&self.context, found))?,
            Err(denial) => return Ok(refuse(denial, &uid)),
        };
        // A heavy review must not wait for Slurm, since it holds the others up.
        if let Some(request) = to_test.filter(|_| turn.is_none())
            && let Some(why) = self.tests.refusal(&self.context, &namespace, request).await
        {
            return Ok(refuse(Denial::Unservable(why), &uid));
        }
        Ok(blocking_if(is_heavy, || conclude(decision, &uid)))
    }

    /// All that a review may have to wait for.
    async fn look_up(&self, mut review: AdmissionRequest) -> Result<Prepared, Denial> {
        let context = &self.context;
        if let Some((owner, is_needed)) = admission::owner_to_read(&review) {
            match runtime::k8s::read_owner(&context.client, &review.namespace, &owner).await {
                Ok(object) => review.owner = object,
                Err(error) if is_needed => {
                    let key = Key::GangSize.qualified();
                    let why =
                        format!("cannot read {owner} for the size of the gang: {error:#}. Try again, or set {key}");
                    return Err(Denial::Unservable(why));
                }
                Err(_) => {}
            }
        }
        review.claims = super::claims::look_up(&context.client, &review, &context.settings).await?;
        let warnings = minicluster::review(&context.miniclusters, &review).await?;
        let state = context.state.now();
        let rules = context.rules.for_namespace(&review.namespace, &state).await;
        Ok(Prepared {
            review,
            rules,
            warnings,
        })
    }
}

struct Prepared {
    review: AdmissionRequest,
    rules: Option<Rules>,
    warnings: Vec<String>,
}

/// Builds nothing of the rest.
fn uid_of(body: &[u8]) -> serde_json::Result<String> {
    #[derive(Deserialize)]
    struct Envelope {
        request: Uid,
    }
    #[derive(Deserialize)]
    struct Uid {
        uid: String,
    }
    Ok(serde_json::from_slice::<Envelope>(body)?.request.uid)
}

fn refuse(denial: Denial, uid: &str) -> Response {
    let (result, warnings) = (Err(denial), Vec::new());
    conclude(Decision { result, warnings }, uid)
}

fn conclude(decision: Decision, uid: &str) -> Response {
    METRICS.admissions.of(outcome(&decision).into()).inc();
    respond(StatusCode::OK, "application/json", decision.into_review(uid))
}

fn blocking_if<T>(is_slow: bool, work: impl FnOnce() -> T) -> T {
    if is_slow {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

/// With the request that Slurm should judge before the decision stands, if any.
fn decide(context: &Context, prepared: Prepared) -> Result<(Decision, Option<JobRequest>), Rejection> {
    let review = &prepared.review;
    let (state, nodes, snapshot) = (context.state.now(), context.nodes.now(), context.slurm.cache.current());
    let (Some(authority), Some(nodes), Some(rules), Some(ranges), Some(quotas)) = (
        state.get(AUTHORITY),
        nodes,
        prepared.rules,
        context.limit_ranges.now(),
        context.quotas.now(),
    ) else {
        return Err(Rejection(
            StatusCode::SERVICE_UNAVAILABLE,
            "this replica is still starting".into(),
        ));
    };
    let constraining = context.slurm.cache.last().filter(|last| last.config.constrains_memory);
    let inputs = AdmissionInputs {
        settings: &context.settings,
        own_namespace: context.namespace(),
        authority,
        cluster: snapshot.as_ref().map(|snapshot| &snapshot.info),
        constraining_cluster: constraining.as_ref().map(|snapshot| &snapshot.info),
        budget: context.slurm.budget(),
        nodes: &nodes,
        rules: &rules,
    };
    let mut to_test = None;
    let mut decision = accounting::review(&context.accounting, review).unwrap_or_else(|| {
        let limits = NamespaceLimits {
            range: LimitRange::of_namespace(&ranges, &review.namespace),
            quotas: GpuQuota::of_namespace(&quotas, &review.namespace),
        };
        to_test = admission::request_to_test(&limits, review, &inputs);
        admission::decide(&limits, review, &inputs)
    });
    decision.warnings.extend(prepared.warnings);
    if let Err(Denial::Unservable(_)) = decision.result {
        // If the partition or node is new, the user's next try finds it.
        context.slurm.cache.refresh_all();
    }
    tracing::debug!(
        kind = review.kind.kind,
        namespace = review.namespace,
        outcome = <&str>::from(outcome(&decision)),
        "Reviewed"
    );
    Ok((decision, to_test))
}

pub async fn serve(server: Server, context: Arc<Context>) -> anyhow::Result<()> {
    let tls = context.serving.admission.acceptor()?;
    server.serve(Some(tls), Admission::new(context)).await;
    Ok(())
}

fn outcome(decision: &Decision) -> ReviewResult {
    match &decision.result {
        Ok(patch) if patch.is_empty() => ReviewResult::Unchanged,
        Ok(_) => ReviewResult::Patched,
        Err(Denial::Invalid(_)) => ReviewResult::Invalid,
        Err(Denial::Unservable(_)) => ReviewResult::Unservable,
        Err(Denial::Forbidden(_)) => ReviewResult::Forbidden,
    }
}
