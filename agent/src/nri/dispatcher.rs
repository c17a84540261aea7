//! Registers with the runtime, and passes each of its calls to the agent.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::net::UnixStream;
use tokio_util::codec::Framed;

use super::messages::*;
use super::redial::{Attempt, Redial};
use super::wire::{Codec, Frame, PLUGIN, RUNTIME};
use crate::agent::{Agent, Shared};
use crate::problem::Problem;
use crate::process::Status;

const NAME: &str = "slurm-agent";
/// Plugins are called in this order. A late one sees what the others have done.
const INDEX: &str = "90";
/// A process closes its sockets before it has quite exited.
const EXIT_TIME: Duration = Duration::from_secs(1);
/// gRPC's codes. The runtime drops a plugin on some others, and would then let the container through.
const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;

/// What the runtime has said on one connection.
#[derive(Default)]
struct Session {
    runtime: String,
    /// The pods' UIDs by their sandboxes' ids, and the containers, while the list comes in parts.
    uids: HashMap<String, String>,
    containers: Vec<ListedContainer>,
}

/// Never returns. Pods stay watched while the runtime is away.
pub async fn run(socket: &Path, agent: &Shared) {
    let mut redial = Redial::default();
    loop {
        let (attempt, error) = connect(socket, agent).await;
        let pause = redial.after(attempt);
        let died = (attempt == Attempt::RuntimeDied).then(|| {
            let next = pause.map_or("it stays away".into(), |it| {
                format!("it tries once more in {} s", it.as_secs())
            });
            format!("the container runtime died as the agent connected to its NRI, so {next}")
        });
        let lost = died
            .is_none()
            .then(|| format!("no NRI connection to the container runtime: {error:#}"));
        {
            let problems = &mut agent.lock().problems;
            problems.set(Problem::RuntimeCrashes, died);
            problems.set(Problem::NoRuntime, lost);
        }
        tokio::time::sleep(pause.unwrap_or(Duration::MAX)).await;
    }
}

async fn connect(socket: &Path, agent: &Shared) -> (Attempt, anyhow::Error) {
    let stream = UnixStream::connect(socket).await;
    let stream = match stream.with_context(|| format!("cannot connect to {}", socket.display())) {
        Ok(stream) => stream,
        Err(error) => return (Attempt::NoSocket, error),
    };
    let runtimes_pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
    let Err(error) = converse(stream, agent).await;
    if agent.lock().runtime.take().is_some() {
        return (Attempt::Served, error);
    }
    tokio::time::sleep(EXIT_TIME).await;
    let has_died = |pid| Status::of(pid).map_or(true, |status| status.has_exited());
    match runtimes_pid.filter(|pid| *pid > 0).is_some_and(has_died) {
        true => (Attempt::RuntimeDied, error),
        false => (Attempt::Dropped, error),
    }
}

async fn converse(stream: UnixStream, agent: &Shared) -> anyhow::Result<std::convert::Infallible> {
    let (mut frames, mut session) = (Framed::new(stream, Codec::default()), Session::default());
    frames.send(registration()).await?;
    loop {
        let frame = frames.next().await.context("the runtime closed the connection")??;
        if frame.connection == PLUGIN {
            let response = answer(&Request::decode(frame.body)?, &mut session, &mut agent.lock())?;
            let body = response.encode_to_vec().into();
            frames.send(Frame { body, ..frame }).await?;
        } else if let Some(status) = Response::decode(frame.body)?.status.filter(|status| status.code != 0) {
            bail!("the runtime refuses the plugin: {}", status.message);
        }
    }
}

fn registration() -> Frame {
    let plugin = RegisterPluginRequest {
        name: NAME.into(),
        index: INDEX.into(),
    };
    let request = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: plugin.encode_to_vec().into(),
    };
    Frame {
        connection: RUNTIME,
        stream: 1,
        body: request.encode_to_vec().into(),
    }
}

fn answer(request: &Request, session: &mut Session, agent: &mut Agent) -> anyhow::Result<Response> {
    let payload = request.payload.clone();
    let result = match request.method.as_str() {
        "Configure" => {
            let config = ConfigureRequest::decode(payload)?;
            session.runtime = format!("{} {}", config.runtime_name, config.runtime_version);
            let events = 1 << (CREATE_CONTAINER - 1) | 1 << (POST_CREATE_CONTAINER - 1) | 1 << (START_CONTAINER - 1);
            Ok(ConfigureResponse { events }.encode_to_vec())
        }
        "Synchronize" => {
            let SynchronizeRequest { pods, containers, more } = Message::decode(payload)?;
            session.take_stock(pods, containers, more, agent);
            Ok(SynchronizeResponse { more }.encode_to_vec())
        }
        "CreateContainer" => {
            let CreateContainerRequest { pod, container } = Message::decode(payload.clone())?;
            let env = agent.hide_gpus(&pod, &MetadataRequest::decode(payload)?.pod, &container);
            agent
                .create_container(&pod, &container)
                .map(|devices| adjustment(env, devices))
        }
        "PostCreateContainer" => {
            let ContainerRequest { pod, container } = Message::decode(payload)?;
            agent.note_creation(&pod, &container);
            Ok(Vec::new())
        }
        "StartContainer" => {
            let ContainerRequest { pod, container } = Message::decode(payload)?;
            agent.start_container(&pod, &container).map(|()| Vec::new())
        }
        // How an older runtime tells of those two.
        "StateChange" => {
            let StateChangeEvent { event, pod, container } = Message::decode(payload)?;
            match event {
                POST_CREATE_CONTAINER => {
                    agent.note_creation(&pod, &container);
                    Ok(Vec::new())
                }
                START_CONTAINER => agent.start_container(&pod, &container).map(|()| Vec::new()),
                _ => Ok(Vec::new()),
            }
        }
        "Shutdown" => Ok(Vec::new()),
        other => return Ok(failure(UNIMPLEMENTED, other)),
    };
    Ok(match result {
        Ok(payload) => Response { status: None, payload },
        Err(why) => failure(FAILED_PRECONDITION, &format!("{why:#}")),
    })
}

impl Session {
    fn take_stock(&mut self, pods: Vec<Sandbox>, containers: Vec<ListedContainer>, more: bool, agent: &mut Agent) {
        for pod in pods {
            agent.learn_pod(&pod);
            self.uids.insert(pod.id, pod.uid);
        }
        self.containers.extend(containers);
        if more {
            return;
        }
        let uids = std::mem::take(&mut self.uids);
        for container in std::mem::take(&mut self.containers) {
            if let Some(uid) = uids.get(&container.sandbox_id) {
                agent.learn_container(uid, &container);
            }
        }
        tracing::info!("Connected to {}, which has {} pods", self.runtime, uids.len());
        agent.runtime = Some(self.runtime.clone());
        agent.problems.set(Problem::NoRuntime, None);
        agent.problems.set(Problem::RuntimeCrashes, None);
    }
}

fn adjustment(env: Vec<(String, String)>, devices: Vec<String>) -> Vec<u8> {
    let adjust = (!env.is_empty() || !devices.is_empty()).then(|| Adjustment {
        env: env.into_iter().map(|(key, value)| KeyValue { key, value }).collect(),
        cdi_devices: devices.into_iter().map(|name| CdiDevice { name }).collect(),
    });
    CreateContainerResponse { adjust }.encode_to_vec()
}

fn failure(code: i32, why: &str) -> Response {
    let message = format!("{NAME}: {why}");
    Response {
        status: Some(RpcStatus { code, message }),
        payload: Vec::new(),
    }
}
