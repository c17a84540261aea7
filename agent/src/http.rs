//! The agent's port: metrics, the readiness probe, and its status for `kubectl slurm doctor`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use common::api::agent::{GrantedJob, STATUS_PATH};
use common::callers::{Callers, Limits};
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
use tokio::sync::{Mutex, oneshot};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, Shared};
use crate::cdi;
use crate::problem::Problem;

/// No body is read and the answers are small, so their bytes are not counted.
const LIMITS: Limits = Limits {
    connections: 256,
    bytes: 0,
};
/// For a whole connection.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// Between two scrapes. Any pod can reach the port, and must not keep the agent from its work.
const PAUSE: Duration = Duration::from_millis(10);
const METRICS_PATH: &str = "/metrics";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Never returns. Each connection has one request.
pub async fn serve(listener: TcpListener, agent: &Shared, with_names: bool, time_allowed: Duration) {
    let (mut callers, mut connections) = (Callers::new(LIMITS), JoinSet::new());
    let scrape_turn = Arc::new(Mutex::new(()));
    loop {
        // One connection at a time, so that the agent's own work comes in between.
        yield_now().await;
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        while let Some(Ok(closed)) = connections.try_join_next() {
            callers.remove(closed);
        }
        // A connection closes when `callers` lets go of its sender.
        let (sender, evicted) = oneshot::channel::<()>();
        let (id, _) = callers.admit(peer.ip(), sender, Instant::now());
        let (agent, scrape_turn) = (Arc::clone(agent), scrape_turn.clone());
        let service = service_fn(move |request: hyper::Request<_>| {
            let (agent, scrape_turn) = (agent.clone(), scrape_turn.clone());
            async move {
                if request.uri().path() == METRICS_PATH {
                    let _turn = scrape_turn.lock().await;
                    sleep(PAUSE).await;
                }
                Ok::<_, Infallible>(respond(request.uri().path(), &agent.lock(), with_names))
            }
        });
        let mut server = http1::Builder::new();
        let connection = server
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(async move {
            tokio::select! {
                _ = timeout(time_allowed, connection) => id,
                _ = evicted => id,
            }
        });
    }
}

fn respond(path: &str, agent: &Agent, with_names: bool) -> Response<Full<Bytes>> {
    let (code, kind, body) = match path {
        METRICS_PATH => (StatusCode::OK, OPEN_METRICS, metrics(agent, with_names)),
        STATUS_PATH => (
            StatusCode::OK,
            "application/json",
            serde_json::to_string(&agent.status()).unwrap_or_default(),
        ),
        // Whatever it cannot do on this node, no rollout should wait for that.
        "/readyz" => (StatusCode::OK, "text/plain", "ok".into()),
        _ => (
            StatusCode::NOT_FOUND,
            "text/plain",
            format!("use {METRICS_PATH}, /readyz or {STATUS_PATH}"),
        ),
    };
    let response = Response::builder().status(code).header(CONTENT_TYPE, kind);
    response.body(body.into()).unwrap_or_default()
}

/// `holder` is the pod's namespace and name, if they may be served. The job's number leads to them, by `squeue`.
fn holder_labels(job: &GrantedJob, gpu: &str, holder: Option<(&str, &str)>) -> Vec<(&'static str, String)> {
    let mut labels = vec![
        // As DCGM's exporter spells it.
        ("UUID", cdi::uuid(&job.gpu_resource, gpu).unwrap_or_default()),
        ("device", gpu.to_owned()),
    ];
    if let Some((namespace, pod)) = holder {
        labels.extend([
            ("namespace", namespace.to_owned()),
            ("pod", pod.to_owned()),
            ("slurm_job", job.id.to_string()),
        ]);
    }
    labels
}

fn metrics(agent: &Agent, with_names: bool) -> String {
    let [holders, shards, problems] = [(); 3].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
    for pod in agent.pods.values() {
        let Some(job) = pod.job().filter(|job| !job.lifecycle.is_over()).map(|job| &job.granted) else {
            continue;
        };
        let holder = with_names.then_some((pod.target.namespace.as_str(), pod.target.name.as_str()));
        for gpu in job.gpus.values().flatten().filter(|_| job.shards.is_empty()) {
            holders.get_or_create(&holder_labels(job, gpu, holder)).set(1);
        }
        // A metric of their own, since a join needs one holder for each GPU.
        for (gpu, count) in &job.shards {
            shards
                .get_or_create(&holder_labels(job, gpu, holder))
                .inc_by((*count).into());
        }
    }
    for &problem in Problem::VARIANTS {
        let labels = vec![("problem", <&str>::from(problem).to_owned())];
        problems.get_or_create(&labels).set(agent.problems.has(problem).into());
    }
    let (mut registry, mut text) = (Registry::with_prefix("slurm_injector"), String::new());
    registry.register("gpu_holder", "1 for each GPU that a pod holds", holders);
    registry.register("gpu_shards", "The shards of each GPU that pods hold", shards);
    registry.register("agent_problem", "1 while the agent has this problem", problems);
    // Writing to a String cannot fail.
    prometheus_client::encoding::text::encode(&mut text, &registry).ok();
    text
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;
    use crate::settings::Settings;

    #[test]
    fn by_default_a_held_gpu_has_no_holder() {
        assert!(!Settings::parse_from(["agent"]).metrics_names);
        let labels = holder_labels(&GrantedJob::default(), "GPU-a", None);
        assert_eq!(Vec::from_iter(labels.iter().map(|(name, _)| *name)), ["UUID", "device"]);
    }

    #[tokio::test]
    async fn idle_connections_make_way_for_the_probe() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let agent = Shared::new(Agent::new(Settings::parse_from(["agent"])).into());
        let (long, longer) = (Duration::from_secs(600), Duration::from_secs(3600));
        tokio::spawn(async move { serve(listener, &agent, false, longer).await });
        let probe = async {
            let mut idle = Vec::new();
            for _ in 0..LIMITS.connections + 50 {
                idle.push(TcpStream::connect(address).await.unwrap());
                yield_now().await;
            }
            let (mut probe, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
            probe.write_all(b"GET /status HTTP/1.1\r\n\r\n").await.unwrap();
            probe.read_to_string(&mut answer).await.unwrap();
            assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
            assert!(idle[0].read_u8().await.is_err());
        };
        // Sooner than the idle ones would time out.
        timeout(long, probe).await.unwrap();
    }
}
