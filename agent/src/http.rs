//! The agent's port: metrics, the readiness probe, and its status for `kubectl slurm doctor`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use common::api::agent::STATUS_PATH;
use http_body_util::Full;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, Shared};
use crate::gpus;
use crate::problem::Problem;

const MOST_CONNECTIONS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Between two connections. Any pod can reach the port, and must not keep the agent from its work.
const PAUSE: Duration = Duration::from_millis(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Never returns. Each connection has one request.
pub async fn serve(listener: TcpListener, agent: &Shared) {
    let mut connections = std::collections::VecDeque::new();
    loop {
        sleep(PAUSE).await;
        let Ok((stream, _)) = listener.accept().await else {
            continue;
        };
        let agent = Arc::clone(agent);
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(request.uri().path(), &agent.lock())))
        });
        let mut server = http1::Builder::new();
        let connection = server
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        let mut task = JoinSet::new();
        task.spawn(timeout(TIMEOUT, connection));
        // The oldest makes way, so that idle callers cannot shut the probe out.
        connections.truncate(MOST_CONNECTIONS - 1);
        connections.push_front(task);
    }
}

fn respond(path: &str, agent: &Agent) -> Response<Full<Bytes>> {
    let status = agent.status();
    let fatal = status.problems.iter().find(|problem| problem.is_fatal);
    let (code, kind, body) = match path {
        "/metrics" => (StatusCode::OK, OPEN_METRICS, metrics(agent)),
        STATUS_PATH => (
            StatusCode::OK,
            "application/json",
            serde_json::to_string(&status).unwrap_or_default(),
        ),
        "/readyz" if fatal.is_none() && status.runtime.is_some() => (StatusCode::OK, "text/plain", "ok".into()),
        "/readyz" => {
            let why = fatal.map_or("the runtime has not listed its pods yet", |problem| &problem.message);
            (StatusCode::SERVICE_UNAVAILABLE, "text/plain", why.into())
        }
        _ => (
            StatusCode::NOT_FOUND,
            "text/plain",
            format!("use /metrics, /readyz or {STATUS_PATH}"),
        ),
    };
    let response = Response::builder().status(code).header(CONTENT_TYPE, kind);
    response.body(body.into()).unwrap_or_default()
}

fn metrics(agent: &Agent) -> String {
    let [holders, problems] = [(); 2].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
    for pod in agent.pods.values() {
        let Some(job) = pod.job().filter(|job| !job.lifecycle.is_over()).map(|job| &job.granted) else {
            continue;
        };
        for gpu in job.gpus.values().flatten() {
            let labels = vec![
                // As DCGM's exporter spells it.
                ("UUID", gpus::uuid(&job.gpu_resource, gpu).unwrap_or_default()),
                ("device", gpu.clone()),
                ("namespace", pod.namespace.clone()),
                ("pod", pod.name.clone()),
                ("slurm_job", job.id.to_string()),
            ];
            holders.get_or_create(&labels).set(1);
        }
    }
    for &problem in Problem::VARIANTS {
        let labels = vec![("problem", <&str>::from(problem).to_owned())];
        problems.get_or_create(&labels).set(agent.problems.has(problem).into());
    }
    let (mut registry, mut text) = (Registry::with_prefix("slurm_injector"), String::new());
    registry.register("gpu_holder", "1 for each GPU that a pod holds", holders);
    registry.register("agent_problem", "1 while the agent has this problem", problems);
    // Writing to a String cannot fail.
    prometheus_client::encoding::text::encode(&mut text, &registry).ok();
    text
}
