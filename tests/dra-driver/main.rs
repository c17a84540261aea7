//! Stands in for the kubelet plugin of NVIDIA's DRA driver. `tests/lab/services/dra.sh` runs it and publishes the devices.
//!
//! It has one thread, so no two claims are prepared at once.

mod authority;
mod claims;
mod messages;

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};

use messages::{Claims, Outcome, Outcomes, PluginInfo, RegistrationStatus};

const DRIVER: &str = "gpu.nvidia.com";
/// It serves both the registration and the claims.
const SOCKET: &str = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock";
/// `lab start` waits for this file.
const REGISTERED: &str = "/run/lab/dra-registered";
/// Before each gRPC message: a byte for compression, and four for the length.
const PREFIX: usize = 5;

fn call(method: &str, request: &[u8]) -> Result<Vec<u8>> {
    let mut outcomes = Outcomes::default();
    match method {
        "GetInfo" => {
            let info = PluginInfo {
                kind: "DRAPlugin".into(),
                name: DRIVER.into(),
                endpoint: SOCKET.into(),
                versions: vec!["v1.DRAPlugin".into()],
            };
            return Ok(info.encode_to_vec());
        }
        "NotifyRegistrationStatus" => {
            let status = RegistrationStatus::decode(request)?;
            ensure!(status.is_registered, "the kubelet refuses us: {}", status.error);
            fs::write(REGISTERED, "")?;
            return Ok(Vec::new());
        }
        "NodePrepareResources" => {
            for claim in Claims::decode(request)?.claims {
                let mut outcome = Outcome::default();
                match claims::prepare(&claim) {
                    Ok(devices) => outcome.devices = devices,
                    Err(error) => outcome.error = format!("{error:#}"),
                }
                eprintln!("prepare {}/{}: {outcome:?}", claim.namespace, claim.name);
                outcomes.claims.insert(claim.uid, outcome);
            }
        }
        "NodeUnprepareResources" => {
            for claim in Claims::decode(request)?.claims {
                claims::unprepare(&claim)?;
                eprintln!("unprepare {}/{}", claim.namespace, claim.name);
                outcomes.claims.insert(claim.uid, Outcome::default());
            }
        }
        _ => bail!("no such method"),
    }
    Ok(outcomes.encode_to_vec())
}

async fn answer(request: Request<RecvStream>, mut respond: SendResponse<Bytes>) -> Result<()> {
    let (head, mut body) = request.into_parts();
    let mut bytes = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        bytes.extend(chunk);
    }
    let method = head.uri.path().rsplit('/').next().unwrap_or_default();
    // An error resets the stream, which the kubelet takes for a failed call.
    let reply = call(method, bytes.get(PREFIX..).unwrap_or_default()).context(method.to_owned())?;
    let head = Response::builder().header("content-type", "application/grpc");
    let mut stream = respond.send_response(head.body(())?, false)?;
    let length = u32::try_from(reply.len())?.to_be_bytes();
    stream.send_data([&[0][..], &length, &reply].concat().into(), false)?;
    Ok(stream.send_trailers(HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]))?)
}

async fn serve(stream: UnixStream) -> Result<()> {
    let (reader, writer) = stream.into_split();
    let (mended, sink) = tokio::io::duplex(4096);
    tokio::spawn(logged(authority::mend(reader, sink)));
    let mut connection = h2::server::handshake(tokio::io::join(mended, writer)).await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(logged(answer(request, respond)));
    }
    Ok(())
}

async fn logged(work: impl Future<Output = Result<()>>) {
    if let Err(error) = work.await {
        eprintln!("{error:#}");
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // The kubelet registers a plugin when its socket appears.
    _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET).context(SOCKET)?;
    loop {
        tokio::spawn(logged(serve(listener.accept().await?.0)));
    }
}
