//! One pod's socket. A tenant can do whatever its shim can, so a caller can send a heartbeat or news of its
//! own pod, and nothing else.

use std::sync::Arc;
use std::time::Duration;

use common::api::Outcome;
use common::api::agent::{BEAT, News, STOPPING};
use futures::future::OptionFuture;
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LinesCodec};

const REFUSAL: &str = "refused: this socket takes only the lines `beat`, `stopping` and `outcome TIME CODE CAUSE`";
const LONGEST_LINE: usize = 64;
/// Between two connections, so that a caller cannot keep the agent busy.
const PAUSE: Duration = Duration::from_millis(100);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// What the shim has sent since the last look.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inbox {
    pub has_beat: bool,
    pub is_stopping: bool,
    pub outcome: Option<Outcome>,
}

/// It closes when it is dropped.
pub struct ShimSocket {
    news: broadcast::Sender<News>,
    inbox: Arc<Mutex<Inbox>>,
    _task: JoinSet<()>,
}

impl ShimSocket {
    pub fn serve(listener: UnixListener) -> Self {
        let (news, inbox, mut task) = (broadcast::Sender::new(8), Arc::default(), JoinSet::new());
        task.spawn(accept(listener, news.clone(), Arc::clone(&inbox)));
        Self {
            news,
            inbox,
            _task: task,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.news.receiver_count() > 0
    }

    pub fn take_inbox(&self) -> Inbox {
        std::mem::take(&mut self.inbox.lock())
    }

    pub fn tell(&self, news: News) {
        // A shim that connects later hears it in answer to its first heartbeat.
        self.news.send(news).ok();
    }
}

/// A pod has one shim, so a new connection takes the place of the last.
async fn accept(listener: UnixListener, news: broadcast::Sender<News>, inbox: Arc<Mutex<Inbox>>) {
    let mut conversation = None;
    loop {
        tokio::select! {
            accepted = async { sleep(PAUSE).await; listener.accept().await } => {
                conversation = accepted.ok().map(|(stream, _)| Box::pin(converse(stream, news.subscribe(), &inbox)));
            }
            Some(_) = OptionFuture::from(conversation.as_mut()) => conversation = None,
        }
    }
}

async fn converse(stream: UnixStream, mut news: broadcast::Receiver<News>, inbox: &Mutex<Inbox>) -> Option<()> {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(LONGEST_LINE));
    let mut resume = std::pin::pin!(sleep(Duration::ZERO));
    loop {
        tokio::select! {
            news = news.recv() => timeout(WRITE_TIMEOUT, lines.send(news.ok()?.to_string())).await.ok()?.ok()?,
            line = async { resume.as_mut().await; lines.next().await } => {
                let line = line?.unwrap_or_default();
                match Outcome::from_line(&line) {
                    Some(outcome) => inbox.lock().outcome = Some(outcome),
                    None if line == BEAT => inbox.lock().has_beat = true,
                    None if line == STOPPING => inbox.lock().is_stopping = true,
                    None => return timeout(WRITE_TIMEOUT, lines.send(REFUSAL)).await.ok()?.ok(),
                }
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
    async fn any_other_input_gets_one_line_and_the_next_caller_is_served() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let socket = ShimSocket::serve(UnixListener::bind(&path).unwrap());
        for input in [
            &b"release 7\n"[..],
            b"\xff\xfe\n",
            b"\n",
            b"outcome 1 256 Exited\n",
            &[b'a'; 1000],
        ] {
            let (mut caller, mut answer) = (UnixStream::connect(&path).await.unwrap(), String::new());
            caller.write_all(input).await.unwrap();
            caller.read_to_string(&mut answer).await.unwrap();
            assert_eq!(answer, format!("{REFUSAL}\n"));
        }
        assert_eq!(socket.take_inbox(), Inbox::default());

        let mut shim = Framed::new(UnixStream::connect(&path).await.unwrap(), LinesCodec::new());
        shim.send(BEAT).await.unwrap();
        while !socket.take_inbox().has_beat {
            tokio::task::yield_now().await;
        }
        socket.tell(News::Attached);
        assert_eq!(shim.next().await.unwrap().unwrap(), "attached");

        let _next = UnixStream::connect(&path).await.unwrap();
        assert!(shim.next().await.is_none() && socket.is_connected());
    }
}
