//! The init container. Every name lookup happens here: in the user's image a static binary would load that image's
//! NSS modules, and they may be built for another libc.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use common::minicluster::{ADDRESS_VARIABLE, Roster};
use tokio::time::{sleep, timeout};

use super::{ROLL_PORT, rank, replace, roll, run_file, say};

/// Holds the address of rank 0.
pub const LEAD_FILE: &str = "lead";
const PAUSE: Duration = Duration::from_millis(250);
/// Longer than cluster DNS remembers that a name did not exist.
const PATIENCE_WITH_DNS: Duration = Duration::from_secs(60);

pub async fn prepare(roster: &Roster) -> anyhow::Result<i32> {
    let copied = std::env::current_exe().and_then(|me| std::fs::copy(me, run_file("slurm-shim")));
    copied.context("cannot copy the shim into the pod's shared directory")?;
    let Some(rank) = rank() else { return Ok(0) };
    if timeout(PATIENCE_WITH_DNS, own_name_resolves(roster, rank)).await.is_err() {
        eprintln!("minicluster: cluster DNS does not know {}, so the other pods may not find it", roster.host(rank));
    }
    let lead = match address_in("MASTER_ADDR") {
        Some(address) => address,
        None => find_lead(roster).await,
    };
    replace(&run_file(LEAD_FILE), &lead.to_string())?;
    Ok(0)
}

fn address_in(variable: &str) -> Option<IpAddr> {
    std::env::var(variable).ok()?.parse().ok()
}

async fn resolve(name: &str) -> Vec<SocketAddr> {
    tokio::net::lookup_host((name, ROLL_PORT)).await.map(Iterator::collect).unwrap_or_default()
}

/// So that once a pod has answered the roll call, the others can reach it by name.
async fn own_name_resolves(roster: &Roster, rank: u32) {
    // With the Service in it, the name is not the one in this pod's own /etc/hosts.
    let name = format!("{}.{}", roster.host(rank), roster.service);
    let own = address_in(ADDRESS_VARIABLE);
    while !resolve(&name).await.iter().any(|found| Some(found.ip()) == own) {
        sleep(PAUSE).await;
    }
}

/// A pod outside the gang is not told where rank 0 is.
async fn find_lead(roster: &Roster) -> IpAddr {
    say(roster, format_args!("looking for {}", roster.host(0)));
    loop {
        for address in resolve(&roster.host(0)).await {
            if roll::is_lead(roster, address).await {
                return address.ip();
            }
        }
        sleep(PAUSE).await;
    }
}
