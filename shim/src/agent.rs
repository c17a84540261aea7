//! The connection to the node's agent, which carries the heartbeat in place of the tether.

use std::time::Duration;

use common::api::Outcome;
use common::api::agent::{BEAT, News};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Lines};
use tokio::time::{Interval, MissedTickBehavior};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Counted in heartbeats and not on the clock, so that a shim that was paused does not blame the agent.
const MOST_UNANSWERED: u8 = 4;

/// A connection to the agent's socket.
pub trait AgentStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> AgentStream for T {}

pub struct AgentLink {
    lines: Lines<BufReader<Box<dyn AgentStream>>>,
    heartbeat: Interval,
    unanswered: u8,
}

impl AgentLink {
    pub fn new(stream: Box<dyn AgentStream>) -> Self {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            lines: BufReader::new(stream).lines(),
            heartbeat,
            unanswered: 0,
        }
    }

    /// The next news, or nothing once the agent has gone. Meanwhile it sends the heartbeats. Dropping the future loses
    /// no news.
    pub async fn hear(&mut self) -> Option<News> {
        while self.unanswered <= MOST_UNANSWERED {
            tokio::select! {
                biased;
                line = self.lines.next_line() => {
                    self.unanswered = 0;
                    if let Ok(news) = line.ok()??.parse() {
                        return Some(news);
                    }
                }
                _ = self.heartbeat.tick() => {
                    self.unanswered += 1;
                    self.send(BEAT).await?;
                }
            }
        }
        None
    }

    pub async fn send(&mut self, line: &str) -> Option<()> {
        self.lines
            .get_mut()
            .write_all(format!("{line}\n").as_bytes())
            .await
            .ok()
    }

    /// Returns when the keeper has it. Other news is dropped meanwhile, and comes again with the next heartbeat.
    pub async fn record(&mut self, outcome: Outcome) -> Option<()> {
        self.send(&outcome.to_line()).await?;
        while self.hear().await? != News::Recorded {}
        Some(())
    }
}
