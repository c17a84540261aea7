//! Registers with the runtime, and passes each of its calls to the agent.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::net::UnixStream;
use tokio_util::codec::Framed;

use super::messages::*;
use super::wire::{Codec, Frame, PLUGIN, RUNTIME};
use crate::agent::{Agent, Shared};

const NAME: &str = "slurm-agent";
/// Plugins are called in this order. A late one sees what the others have done.
const INDEX: &str = "90";
const RECONNECT: Duration = Duration::from_millis(500);
/// gRPC's codes. The runtime drops a plugin on some others, and would then let the container through.
const FAILED_PRECONDITION: i32 = 9;
const UNIMPLEMENTED: i32 = 12;

/// Never returns. The pods that are known stay watched while the runtime is away.
pub async fn run(socket: &Path, agent: &Shared) {
    loop {
        let Err(error) = converse(socket, agent).await;
        agent.lock().lose_runtime(&error);
        tokio::time::sleep(RECONNECT).await;
    }
}

async fn converse(socket: &Path, agent: &Shared) -> anyhow::Result<std::convert::Infallible> {
    let stream = UnixStream::connect(socket).await;
    let stream = stream.with_context(|| format!("cannot connect to {}", socket.display()))?;
    let (mut frames, mut runtime) = (Framed::new(stream, Codec::default()), String::new());
    frames.send(registration()).await?;
    loop {
        let frame = frames.next().await.context("the runtime closed the connection")??;
        if frame.connection == PLUGIN {
            let response = answer(&Request::decode(frame.body)?, &mut runtime, &mut agent.lock())?;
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

fn answer(request: &Request, runtime: &mut String, agent: &mut Agent) -> anyhow::Result<Response> {
    let payload = &request.payload[..];
    let result = match request.method.as_str() {
        "Configure" => {
            let config = ConfigureRequest::decode(payload)?;
            *runtime = format!("{} {}", config.runtime_name, config.runtime_version);
            let events = 1 << (CREATE_CONTAINER - 1) | 1 << (START_CONTAINER - 1);
            Ok(ConfigureResponse { events }.encode_to_vec())
        }
        "Synchronize" => {
            let SynchronizeRequest { pods, containers, more } = Message::decode(payload)?;
            agent.synchronize(pods, containers, (!more).then_some(runtime));
            Ok(SynchronizeResponse { more }.encode_to_vec())
        }
        "CreateContainer" => {
            let ContainerRequest { pod, container } = Message::decode(payload)?;
            let env = agent.hide_gpus(&pod, &MetadataRequest::decode(payload)?.pod, &container);
            agent
                .create_container(&pod, &container)
                .map(|devices| adjustment(env, devices))
        }
        "StartContainer" => {
            let ContainerRequest { pod, container } = Message::decode(payload)?;
            agent.start_container(&pod, &container).map(|()| Vec::new())
        }
        // How an older runtime tells of a start.
        "StateChange" => match StateChangeEvent::decode(payload)? {
            StateChangeEvent {
                event: START_CONTAINER,
                pod,
                container,
            } => agent.start_container(&pod, &container).map(|()| Vec::new()),
            _ => Ok(Vec::new()),
        },
        "Shutdown" => Ok(Vec::new()),
        other => return Ok(failure(UNIMPLEMENTED, other)),
    };
    Ok(match result {
        Ok(payload) => Response { status: None, payload },
        Err(why) => failure(FAILED_PRECONDITION, &format!("{why:#}")),
    })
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
