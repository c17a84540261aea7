//! The init container, which ends when the gate opens.

use std::path::Path;

use anyhow::bail;
use common::api::protocol::{SHIM_CONTAINER, STATE_DIR};

use crate::gate;
use crate::pod::Annotations;
use crate::poll::PollInterval;

pub async fn run(termination: impl Future<Output = ()>) -> anyhow::Result<()> {
    tracing::info!("Waiting for Slurm. `kubectl logs POD -c {SHIM_CONTAINER}` tells why.");
    let opened = async {
        let interval = PollInterval::from_now();
        while !gate::is_open(Path::new(STATE_DIR))? {
            tokio::time::sleep(interval.pause()).await;
        }
        Ok(())
    };
    tokio::select! {
        result = opened => result,
        () = termination => match Annotations::read() {
            Annotations { stopped: true, reason, .. } => bail!("{reason}"),
            _ => bail!("The pod was stopped before Slurm granted its job."),
        },
    }
}
