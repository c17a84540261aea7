//! The init container. Every name lookup happens here: in the user's image a static binary would load that image's
//! NSS modules, and they may be built for another libc.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use common::api::minicluster::{ADDRESS_VARIABLE, MiniClusterConfig};
use tokio::time::{sleep, timeout};

use super::local::{rank, replace, run_file, say};
use super::roll::{self, ROLL_PORT};

/// Holds the address of rank 0.
pub const LEAD_FILE: &str = "lead";
const PAUSE: Duration = Duration::from_millis(250);
/// Longer than cluster DNS remembers that a name did not exist.
const DNS_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn prepare(config: &MiniClusterConfig) -> anyhow::Result<i32> {
    let copied = std::env::current_exe().and_then(|me| std::fs::copy(me, run_file("slurm-shim")));
    copied.context("cannot copy the shim into the pod's shared directory")?;
    let Some(rank) = rank() else { return Ok(0) };
    let is_named = rank == 0 || !config.only_lead_is_named;
    if is_named && timeout(DNS_TIMEOUT, own_name_resolves(config, rank)).await.is_err() {
        eprintln!(
            "minicluster: cluster DNS does not know {}, so the other pods may not find it",
            config.host(rank)
        );
    }
    let lead = match address_in("MASTER_ADDR") {
        Some(address) => address,
        None => find_lead(config).await,
    };
    replace(&run_file(LEAD_FILE), &lead.to_string())?;
    Ok(0)
}

fn address_in(variable: &str) -> Option<IpAddr> {
    std::env::var(variable).ok()?.parse().ok()
}

async fn resolve(name: &str) -> Vec<SocketAddr> {
    tokio::net::lookup_host((name, ROLL_PORT))
        .await
        .map(Iterator::collect)
        .unwrap_or_default()
}

/// So that once a pod has answered the roll call, the others can reach it by name.
async fn own_name_resolves(config: &MiniClusterConfig, rank: u32) {
    // With the Service in it, the name is not the one in this pod's own /etc/hosts.
    let name = format!("{}.{}", config.host(rank), config.service);
    let own = address_in(ADDRESS_VARIABLE);
    while !resolve(&name).await.iter().any(|found| Some(found.ip()) == own) {
        sleep(PAUSE).await;
    }
}

/// A pod outside the gang is not told where rank 0 is.
async fn find_lead(config: &MiniClusterConfig) -> IpAddr {
    say(config, format_args!("looking for {}", config.host(0)));
    loop {
        for address in resolve(&config.host(0)).await {
            if roll::is_lead(config, address).await {
                return address.ip();
            }
        }
        sleep(PAUSE).await;
    }
}
