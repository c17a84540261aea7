//! Tracks which workers are up. Each worker holds one connection to rank 0 for as long as both live:
//!
//! ```text
//! worker: ID RANK      rank 0: here      rank 0, once enough have answered: go      rank 0 ends: the stream closes
//! ```

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use common::api::minicluster::MiniClusterConfig;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::hosts::{self, Present};

pub const ROLL_PORT: u16 = 8051;
const GREETING: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(200);
/// How long a quorum waits for the next of the expected pods.
const STRAGGLERS: Duration = Duration::from_secs(30);

/// On both families where the pod has both.
pub async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    let any = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)),
        (Ipv4Addr::UNSPECIFIED, port).into(),
    ];
    TcpListener::bind(any.as_slice())
        .await
        .with_context(|| format!("cannot listen on port {port}: leave it free"))
}

enum News {
    Came(u32, SocketAddr, OwnedWriteHalf),
    Left(u32, SocketAddr),
}

/// Rank 0's side. It keeps the files of `hosts` current, and sets `started` after the workers have their word.
pub async fn call(
    config: &MiniClusterConfig,
    listener: TcpListener,
    directory: &Path,
    started: &watch::Sender<bool>,
) -> anyhow::Result<Infallible> {
    let (tell, mut news) = mpsc::unbounded_channel();
    let mut workers = BTreeMap::<u32, (SocketAddr, OwnedWriteHalf)>::new();
    let mut last_call = Instant::now() + STRAGGLERS;
    loop {
        let mut present: Present = workers
            .iter()
            .map(|(rank, (peer, _))| (*rank, peer.ip().to_canonical()))
            .collect();
        present.insert(0, Ipv4Addr::LOCALHOST.into());
        hosts::publish(directory, config, &present)?;

        let quorate = !*started.borrow() && present.len() >= config.quorum as usize;
        if quorate && (present.len() >= config.expected as usize || Instant::now() >= last_call) {
            for (_, worker) in workers.values_mut() {
                worker.write_all(b"go\n").await.ok();
            }
            started.send_replace(true);
            continue;
        }
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => drop(tokio::spawn(attend(config.id.clone(), stream, peer, tell.clone()))),
                Err(_) => sleep(PAUSE).await,
            },
            Some(item) = news.recv() => match item {
                News::Came(rank, peer, mut worker) => {
                    let late = *started.borrow();
                    if late {
                        worker.write_all(b"go\n").await.ok();
                    }
                    workers.insert(rank, (peer, worker));
                    last_call = Instant::now() + STRAGGLERS;
                }
                // The pod's replacement may have answered already.
                News::Left(rank, peer) => workers.retain(|other, (at, _)| (*other, *at) != (rank, peer)),
            },
            () = sleep_until(last_call), if quorate => {}
        }
    }
}

async fn attend(id: String, stream: TcpStream, peer: SocketAddr, tell: mpsc::UnboundedSender<News>) -> Option<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let greeting = timeout(GREETING, line(&mut reader)).await.ok()?.ok()??;
    let rank = greeting.strip_prefix(&id)?.strip_prefix(' ')?;
    writer.write_all(b"here\n").await.ok()?;
    let rank = rank.parse().ok().filter(|rank| *rank > 0)?;
    tell.send(News::Came(rank, peer, writer)).ok()?;
    line(&mut reader).await.ok();
    tell.send(News::Left(rank, peer)).ok()
}

/// A worker's side. It sets `started` on the word, and returns when rank 0 has ended.
pub async fn answer(config: &MiniClusterConfig, rank: u32, lead: SocketAddr, started: &watch::Sender<bool>) {
    loop {
        // Only an orderly close is rank 0's end. A reset may be the network's doing.
        if let Some(mut stream) = greet(config, &rank.to_string(), lead).await {
            loop {
                match line(&mut stream).await {
                    Ok(Some(_)) => drop(started.send_replace(true)),
                    Ok(None) => return,
                    Err(_) => break,
                }
            }
        }
        sleep(PAUSE).await;
    }
}

pub async fn is_lead(config: &MiniClusterConfig, address: SocketAddr) -> bool {
    greet(config, "?", address).await.is_some()
}

async fn greet(config: &MiniClusterConfig, rank: &str, lead: SocketAddr) -> Option<BufReader<TcpStream>> {
    let attempt = async {
        let mut stream = BufReader::new(TcpStream::connect(lead).await.ok()?);
        stream
            .write_all(format!("{} {rank}\n", config.id).as_bytes())
            .await
            .ok()?;
        (line(&mut stream).await.ok()?? == "here").then_some(stream)
    };
    timeout(GREETING, attempt).await.ok()?
}

async fn line(reader: &mut BufReader<impl AsyncRead + Unpin>) -> io::Result<Option<String>> {
    const LONGEST: u64 = 128;
    let mut text = String::new();
    let length = reader.take(LONGEST).read_line(&mut text).await?;
    Ok((length > 0).then(|| text.trim_end().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(id: &str, quorum: u32) -> MiniClusterConfig {
        MiniClusterConfig {
            id: id.into(),
            name: "sim".into(),
            quorum,
            expected: quorum,
            slots: 1,
            ..MiniClusterConfig::default()
        }
    }

    async fn when_set(flag: &watch::Sender<bool>) {
        flag.subscribe().wait_for(|set| *set).await.unwrap();
    }

    #[tokio::test]
    async fn all_start_once_the_last_has_answered_and_a_worker_ends_with_rank_0() {
        let (ours, directory) = (config("ours", 2), tempfile::tempdir().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (lead_started, worker_started) = (watch::Sender::new(false), watch::Sender::new(false));
        let (may_answer, answer_now) = tokio::sync::oneshot::channel();
        let lead = async {
            let user_log = async {
                assert!(!is_lead(&config("another", 2), address).await);
                assert!(is_lead(&ours, address).await);
                assert!(
                    !*lead_started.borrow(),
                    "neither a stranger nor a question counts as a pod"
                );
                may_answer.send(()).unwrap();
                when_set(&lead_started).await;
                std::fs::read_to_string(directory.path().join("hostfile")).unwrap()
            };
            tokio::select! {
                failure = call(&ours, listener, directory.path(), &lead_started) => panic!("{failure:?}"),
                hostfile = user_log => hostfile,
            }
        };
        let worker = async {
            answer_now.await.unwrap();
            answer(&ours, 1, address, &worker_started).await;
        };
        let (hostfile, ()) = tokio::join!(lead, worker);
        assert_eq!(hostfile, "sim-0\nsim-1\n");
        assert!(
            *worker_started.borrow(),
            "the word reaches a worker even if rank 0 ends at once"
        );
    }
}
