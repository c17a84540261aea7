//! One pod's socket. A tenant can do whatever its shim can, so a caller can send a heartbeat and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::api::agent::{BEAT, News};
use futures::future::OptionFuture;
use futures::{SinkExt, StreamExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LinesCodec};

const LONGEST_LINE: usize = 64;
/// Between two connections, so that a caller cannot keep the agent busy.
const PAUSE: Duration = Duration::from_millis(100);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// It closes when it is dropped.
pub struct ShimSocket {
    news: broadcast::Sender<News>,
    has_beat: Arc<AtomicBool>,
    _task: JoinSet<()>,
}

impl ShimSocket {
    pub fn serve(listener: UnixListener) -> Self {
        let (news, has_beat, mut task) = (broadcast::Sender::new(8), Arc::default(), JoinSet::new());
        task.spawn(accept(listener, news.clone(), Arc::clone(&has_beat)));
        Self {
            news,
            has_beat,
            _task: task,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.news.receiver_count() > 0
    }

    /// Whether a heartbeat has come since the last call.
    pub fn take_beat(&self) -> bool {
        self.has_beat.swap(false, Ordering::Relaxed)
    }

    pub fn tell(&self, news: News) {
        // A shim that connects later hears it in answer to its first heartbeat.
        self.news.send(news).ok();
    }
}

/// A pod has one shim, so a new connection takes the place of the last.
async fn accept(listener: UnixListener, news: broadcast::Sender<News>, has_beat: Arc<AtomicBool>) {
    let mut conversation = None;
    loop {
        tokio::select! {
            accepted = async { sleep(PAUSE).await; listener.accept().await } => {
                conversation = accepted.ok().map(|(stream, _)| Box::pin(converse(stream, news.subscribe(), &has_beat)));
            }
            Some(_) = OptionFuture::from(conversation.as_mut()) => conversation = None,
        }
    }
}

async fn converse(stream: UnixStream, mut news: broadcast::Receiver<News>, has_beat: &AtomicBool) -> Option<()> {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(LONGEST_LINE));
    let mut resume = std::pin::pin!(sleep(Duration::ZERO));
    loop {
        tokio::select! {
            news = news.recv() => timeout(WRITE_TIMEOUT, lines.send(news.ok()?.to_string())).await.ok()?.ok()?,
            line = async { resume.as_mut().await; lines.next().await } => {
                if !line?.is_ok_and(|line| line == BEAT) {
                    let refusal = format!("refused: this socket takes only the line `{BEAT}`");
                    return timeout(WRITE_TIMEOUT, lines.send(refusal)).await.ok()?.ok();
                }
                has_beat.store(true, Ordering::Relaxed);
                resume.set(sleep(PAUSE));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn anything_but_a_heartbeat_gets_one_line_and_the_next_caller_is_served() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let socket = ShimSocket::serve(UnixListener::bind(&path).unwrap());
        for input in [&b"release 7\n"[..], b"\xff\xfe\n", b"\n", &[b'a'; 1000]] {
            let (mut caller, mut answer) = (UnixStream::connect(&path).await.unwrap(), String::new());
            caller.write_all(input).await.unwrap();
            caller.read_to_string(&mut answer).await.unwrap();
            assert_eq!(answer, "refused: this socket takes only the line `beat`\n");
        }
        assert!(!socket.take_beat());

        let mut shim = Framed::new(UnixStream::connect(&path).await.unwrap(), LinesCodec::new());
        shim.send(BEAT).await.unwrap();
        while !socket.take_beat() {
            tokio::task::yield_now().await;
        }
        socket.tell(News::Attached);
        assert_eq!(shim.next().await.unwrap().unwrap(), "attached");

        let _next = UnixStream::connect(&path).await.unwrap();
        assert!(shim.next().await.is_none() && socket.is_connected());
    }
}
