//! Runs the command of a container that the entry script wraps.

use std::future::pending;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use common::api::minicluster::{JOINED, MiniClusterConfig, REPLACE_ME, RUN_DIR, STARTED_FILE};
use common::text::count;
use tokio::sync::watch;
use tokio::time::timeout;

use super::local::{rank, read, replace, run_file, say, ssh_key};
use super::process::{Group, TERMINATED};
use super::roll::{self, ROLL_PORT};
use super::rshd::{self, SHELL_PORT};
use super::setup::LEAD_FILE;

/// After rank 0 has ended, a worker's command has this long to end by itself, and as long again after SIGTERM.
const LAST_WORDS: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum End {
    Exited(i32),
    /// Rank 0 has ended.
    Dismissed,
    /// The pod is being stopped.
    Terminated,
}

fn exit_code(rank: u32, end: End) -> i32 {
    match (rank, end) {
        (0, End::Terminated) => TERMINATED,
        (_, End::Terminated) => REPLACE_ME,
        // A command that happens to use this code must not be run again and again.
        (_, End::Exited(REPLACE_ME)) => 1,
        (_, End::Exited(code)) => code,
        (_, End::Dismissed) => 0,
    }
}

/// The main container: answers the roll call, runs the command if it has one, and ends with rank 0.
pub async fn take_part(
    config: &MiniClusterConfig,
    command: &[String],
    termination: impl Future<Output = ()>,
) -> anyhow::Result<i32> {
    let rank = rank().context("this pod has no rank")?;
    if config.remote_shell {
        tokio::spawn(rshd::serve(roll::listen(SHELL_PORT).await?, ssh_key()?));
    }
    let started = watch::Sender::new(false);
    let mut roll_call = pin!(keep_in_touch(config, rank, &started));
    let mut termination = pin!(termination);
    let mut running = None;
    let end = tokio::select! {
        () = &mut termination => End::Terminated,
        ended = &mut roll_call => ended.map(|()| End::Dismissed)?,
        code = work(config, command, &started, &mut running) => End::Exited(code?),
    };
    let end = match end {
        // Rank 0's command may be so short that its word and its end arrive together.
        End::Dismissed if *started.borrow() && !command.is_empty() => tokio::select! {
            () = termination => End::Terminated,
            code = timeout(LAST_WORDS, finish(config, command, &mut running)) => match code {
                Ok(code) => End::Exited(code?),
                Err(_) => End::Dismissed,
            },
        },
        end => end,
    };
    match (end, &mut running) {
        (End::Terminated, Some(running)) => running.stop().await,
        (End::Dismissed, Some(running)) => drop(timeout(LAST_WORDS, running.stop()).await),
        _ => {}
    }
    if end == End::Dismissed {
        say(config, format_args!("{} has ended", config.host(0)));
    }
    if *started.borrow() {
        std::fs::write("/dev/termination-log", JOINED).ok();
    }
    Ok(exit_code(rank, end))
}

/// Any other container. With no command it idles.
pub async fn run_beside(
    config: &MiniClusterConfig,
    command: &[String],
    termination: impl Future<Output = ()>,
) -> anyhow::Result<i32> {
    let mut running = None;
    tokio::select! {
        code = finish(config, command, &mut running) => return code,
        () = termination => {}
    }
    if let Some(running) = &mut running {
        running.stop().await;
    }
    Ok(TERMINATED)
}

async fn keep_in_touch(config: &MiniClusterConfig, rank: u32, started: &watch::Sender<bool>) -> anyhow::Result<()> {
    if rank == 0 {
        say(config, format_args!("waiting for {}", count(config.expected, "pod")));
        match roll::call(config, roll::listen(ROLL_PORT).await?, Path::new(RUN_DIR), started).await? {}
    }
    let lead = read(&run_file(LEAD_FILE))?
        .parse()
        .context("cannot read the address of rank 0")?;
    say(config, format_args!("joining {}", config.host(0)));
    roll::answer(config, rank, SocketAddr::new(lead, ROLL_PORT), started).await;
    Ok(())
}

async fn work(
    config: &MiniClusterConfig,
    command: &[String],
    started: &watch::Sender<bool>,
    running: &mut Option<Group>,
) -> anyhow::Result<i32> {
    started.subscribe().wait_for(|started| *started).await?;
    say(config, "started");
    if !(config.flux && rank() == Some(0)) {
        replace(&run_file(STARTED_FILE), "")?;
    }
    let code = finish(config, command, running).await?;
    if config.stay {
        say(
            config,
            format_args!("the command exited with {code}; the pod stays, as the cluster is interactive"),
        );
        pending::<()>().await;
    }
    Ok(code)
}

/// Starts the command unless it has been started, and waits for its exit code. With no command it waits for ever.
async fn finish(config: &MiniClusterConfig, command: &[String], running: &mut Option<Group>) -> anyhow::Result<i32> {
    let Some((program, arguments)) = command.split_first() else {
        return pending().await;
    };
    let running = match running {
        Some(running) => running,
        None => running.insert(Group::start(program, arguments)?),
    };
    let code = running.wait().await;
    if config.timed {
        eprintln!(
            "minicluster: the command took {:.2} s",
            running.since.elapsed().as_secs_f64()
        );
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_that_was_stopped_from_outside_asks_to_be_replaced() {
        assert_eq!(exit_code(1, End::Terminated), REPLACE_ME);
        assert_eq!(exit_code(0, End::Terminated), TERMINATED);
        assert_eq!(exit_code(1, End::Dismissed), 0);
        assert_eq!(exit_code(1, End::Exited(3)), 3);
        for rank in [0, 1] {
            assert_eq!(exit_code(rank, End::Exited(REPLACE_ME)), 1);
        }
    }
}
