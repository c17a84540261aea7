//! Runs commands on a connection, with deadlines and with limits on their output.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::timeout;

use super::Error;
use super::channel::{Channel, Exec, Output};
use crate::text::one_line;

pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_LINE: usize = 1 << 20;
const LONGEST_OUTPUT: usize = 128 << 20;
/// A tenant can make its own login print anything, and what it prints takes many times its size once it is read.
const LONGEST_TENANTS_OUTPUT: usize = 1 << 20;

pub(super) async fn in_time<T>(limit: Duration, step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(limit, step)
        .await
        .map_err(|_| Error::Lost(format!("no answer in {} s", limit.as_secs())))?
}

pub struct Connection {
    host: Box<dyn Exec>,
    longest_output: usize,
}

impl Connection {
    pub fn new(host: impl Exec + 'static) -> Self {
        Self {
            host: Box::new(host),
            longest_output: LONGEST_OUTPUT,
        }
    }

    /// Allows its commands far less output.
    pub fn of_a_tenant(self) -> Self {
        Self {
            longest_output: LONGEST_TENANTS_OUTPUT,
            ..self
        }
    }

    pub fn is_closed(&self) -> bool {
        self.host.is_closed()
    }

    pub async fn start(&self, command: &str) -> Result<Session, Error> {
        self.start_with(&[], command).await
    }

    /// sshd sets those of the variables that its `AcceptEnv` names.
    pub async fn start_with(&self, variables: &[(&str, &str)], command: &str) -> Result<Session, Error> {
        let channel = in_time(STEP_TIMEOUT, self.host.exec(variables, command)).await?;
        Ok(Session {
            channel,
            unread: VecDeque::new(),
            stderr: Vec::new(),
            status: None,
            longest_output: self.longest_output,
        })
    }

    /// Runs a command to its end, and returns its stdout.
    pub async fn run(&self, command: &str, input: &str, limit: Duration) -> Result<String, Error> {
        Ok(self.start(command).await?.finish(input, limit).await?.1)
    }
}

/// A running command.
pub struct Session {
    channel: Box<dyn Channel>,
    unread: VecDeque<u8>,
    stderr: Vec<u8>,
    status: Option<u32>,
    longest_output: usize,
}

impl Session {
    pub async fn send_line(&self, line: &str) -> Result<(), Error> {
        in_time(STEP_TIMEOUT, self.channel.write(&format!("{line}\n"))).await
    }

    /// Gives the command all its input, and returns its exit status and its stdout.
    pub async fn finish(mut self, input: &str, limit: Duration) -> Result<(u32, String), Error> {
        in_time(limit, async {
            self.channel.write(input).await?;
            self.channel.close_input().await?;
            let mut output = String::new();
            while let Some(line) = self.next_line().await? {
                output.extend([&line, "\n"]);
                if output.len() > self.longest_output {
                    return Err(Error::Lost("the command printed without end".into()));
                }
            }
            Ok((self.status.ok_or_else(|| self.lost())?, output))
        })
        .await
    }

    /// The next line of stdout, or `None` once the channel has closed. Dropping the future loses nothing.
    pub async fn next_line(&mut self) -> Result<Option<String>, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return Ok(Some(String::from_utf8_lossy(&line[..end]).into_owned()));
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(Error::Lost("the command printed a line without end".into()));
            }
            match self.channel.read().await {
                Some(Output::Stdout(data)) => self.unread.extend(data),
                Some(Output::Stderr(data)) => {
                    self.stderr.extend(data);
                    self.stderr.drain(..self.stderr.len().saturating_sub(500));
                }
                Some(Output::Exit(status)) => self.status = Some(status),
                None => return Ok(None),
            }
        }
    }

    /// The last of what the command wrote to stderr.
    pub fn complaints(&self) -> String {
        one_line(&String::from_utf8_lossy(&self.stderr))
    }

    /// The error for a command that ended too soon.
    pub fn lost(&self) -> Error {
        Error::Lost(
            format!("the session closed. {}", self.complaints())
                .trim_end_matches(['.', ' '])
                .to_owned(),
        )
    }
}
