//! `kubectl slurm`: Slurm's side of pods, for someone who has a kubeconfig and no login.

mod cli;
mod cluster;
mod complete;
mod doctor;
mod enroll;
mod history;
mod nodes;
mod output;
mod pods;
mod queue;
mod render;
mod webhook;
mod why;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use self::cli::{Cli, Command};
use self::cluster::Cluster;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let result = match words.split_first() {
        Some((first, typed)) if first == "__complete" => complete::run(typed).await.map(|()| ExitCode::SUCCESS),
        _ => run(Cli::parse()).await,
    };
    result.unwrap_or_else(|error| {
        // As in `kubectl slurm queue | head`.
        if error
            .downcast_ref::<output::Closed>()
            .is_some_and(|closed| closed.0.kind() == ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        output::note(&format!("error: {}", cluster::describe(error)));
        ExitCode::FAILURE
    })
}

async fn run(Cli { command, target }: Cli) -> anyhow::Result<ExitCode> {
    let cluster = Cluster::connect(&target).await?;
    match command {
        Command::Queue(options) => queue::run(&cluster, &options).await?,
        Command::Nodes(options) => nodes::run(&cluster, &options).await?,
        Command::Why(options) => why::run(&cluster, &options).await?,
        Command::History(options) => history::run(&cluster, &options).await?,
        Command::Enroll(options) => enroll::run(&cluster, &options).await?,
        Command::Render(options) => render::run(&cluster, &options).await?,
        Command::Doctor(options) => return doctor::run(&cluster, &options).await,
    }
    Ok(ExitCode::SUCCESS)
}
