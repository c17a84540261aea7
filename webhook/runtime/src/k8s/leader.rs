//! Leader election.

use std::time::Duration;

use anyhow::{Context, bail};
use common::backoff::Backoff;
use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tracing::{info, warn};

/// Short, because no pod gets its grant while no one leads.
const LEASE_SECONDS: u64 = 10;
/// How late a renewal may be. A busy API server must not cause a change of leader, which lists every pod anew.
const GRACE_SECONDS: u64 = 7;

/// Runs `lead` whenever this replica holds the lease, and gives the lease up once `stop` has come.
pub async fn campaign<F: Future<Output = ()>>(
    client: &Client,
    stop: impl Future<Output = ()>,
    lead: impl Fn() -> F,
) -> anyhow::Result<()> {
    tokio::pin!(stop);
    let (mut leading, election) = tokio::select! {
        manager = enter(client) => manager.watch().await,
        () = &mut stop => return Ok(()),
    };
    loop {
        let leads = *leading.borrow_and_update();

        info!("{}", if leads { "Leading" } else { "Following" });
        let work = async {
            if leads {
                lead().await
            } else {
                std::future::pending().await
            }
        };
        tokio::select! {
            () = work => bail!("a controller has failed"),
            changed = leading.wait_for(|now| *now != leads) => drop(changed.context("the election has ended")?),
            () = &mut stop => break,
        }
    }
    drop(leading);

    tokio::time::timeout(Duration::from_secs(2), election).await.ok();
    Ok(())
}

async fn enter(client: &Client) -> LeaseManager {
    let identity = format!(
        "{}-{:04x}",
        std::env::var("HOSTNAME").unwrap_or_default(),
        fastrand::u16(..)
    );
    let mut backoff = Backoff::up_to(Duration::from_secs(3));
    loop {
        let builder =
            LeaseManagerBuilder::new(client.clone(), common::api::NAME).with_namespace(client.default_namespace());
        match builder
            .with_identity(&identity)
            .with_duration(LEASE_SECONDS)
            .with_grace(GRACE_SECONDS)
            .build()
            .await
        {
            Ok(manager) => return manager,
            Err(error) => warn!("Cannot enter the election: {error}. Trying again"),
        }
        backoff.wait().await;
    }
}
