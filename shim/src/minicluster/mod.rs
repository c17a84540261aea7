//! `slurm-shim minicluster`: what joins the pods of a MiniCluster. All but `setup` run in the user's own image, from
//! a copy of this static binary, so that the image needs no more than a shell.

mod hosts;
mod local;
mod member;
mod process;
mod roll;
mod rsh;
mod rshd;
mod setup;

use std::path::Path;

use anyhow::{Context, bail};
use common::api::minicluster::{CONFIG_FILE, FILES_DIR, MiniClusterConfig};

const USAGE: &str =
    "usage: slurm-shim minicluster setup | member [COMMAND...] | run [COMMAND...] | rsh HOST COMMAND...";

/// Returns the exit code.
pub async fn main(arguments: &[String], termination: impl Future<Output = ()>) -> anyhow::Result<i32> {
    let config = local::read(&Path::new(FILES_DIR).join(CONFIG_FILE))?;
    let config: MiniClusterConfig =
        serde_json::from_str(&config).context("cannot read the MiniCluster's configuration")?;
    let Some((verb, rest)) = arguments.split_first() else {
        bail!(USAGE)
    };
    match verb.as_str() {
        "member" => member::take_part(&config, rest, termination).await,
        "run" => member::run_beside(&config, rest, termination).await,
        "setup" => until(termination, setup::prepare(&config)).await,
        "rsh" => until(termination, rsh::main(rest)).await,
        _ => bail!(USAGE),
    }
}

async fn until(stop: impl Future<Output = ()>, work: impl Future<Output = anyhow::Result<i32>>) -> anyhow::Result<i32> {
    tokio::select! {
        code = work => code,
        () = stop => Ok(process::TERMINATED),
    }
}
