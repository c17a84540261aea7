//! The files on rank 0 that list the pods present.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use common::api::minicluster::{HOSTFILE, MiniClusterConfig, OPEN_MPI_HOSTFILE};

pub const ADDRESSES_FILE: &str = "addresses";

/// By rank.
pub type Present = BTreeMap<u32, IpAddr>;

pub fn publish(directory: &Path, config: &MiniClusterConfig, present: &Present) -> anyhow::Result<()> {
    files(config, present)
        .iter()
        .try_for_each(|(name, text)| super::local::replace(&directory.join(name), text))
}

/// The addresses come first, so that a host in a hostfile can always be reached.
fn files(config: &MiniClusterConfig, present: &Present) -> [(&'static str, String); 3] {
    let lines = |line: &dyn Fn(String, &IpAddr) -> String| {
        present
            .iter()
            .map(|(rank, address)| line(config.host(*rank), address))
            .collect()
    };
    [
        (ADDRESSES_FILE, lines(&|host, address| format!("{host} {address}\n"))),
        (
            HOSTFILE,
            lines(&|host, _| format!("{host}\n").repeat(config.slots as usize)),
        ),
        (
            OPEN_MPI_HOSTFILE,
            lines(&|host, _| format!("{host} slots={}\n", config.slots)),
        ),
    ]
}

/// Takes a short name, a qualified one or an address.
pub fn address_of(host: &str, addresses: &str) -> Option<IpAddr> {
    let short = host.split('.').next()?;
    let mut known = addresses.lines().filter_map(|line| line.split_once(' '));
    known
        .find(|(name, address)| *name == short || *address == host)?
        .1
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_pods() -> [(&'static str, String); 3] {
        let config = MiniClusterConfig {
            name: "sim".into(),
            slots: 2,
            ..MiniClusterConfig::default()
        };
        files(&config, &[(10, [10, 0, 0, 9].into()), (2, [10, 0, 0, 7].into())].into())
    }

    #[test]
    fn hostfiles_list_the_slots_in_the_order_of_ranks() {
        let [_, (_, plain), (_, open_mpi)] = two_pods();
        assert_eq!(plain, "sim-2\nsim-2\nsim-10\nsim-10\n");
        assert_eq!(open_mpi, "sim-2 slots=2\nsim-10 slots=2\n");
    }

    #[test]
    fn only_a_pod_that_is_present_has_an_address() {
        let [(_, addresses), ..] = two_pods();
        for host in ["sim-10", "sim-10.flux-service", "10.0.0.9"] {
            assert_eq!(address_of(host, &addresses), Some([10, 0, 0, 9].into()), "{host}");
        }
        for host in ["sim-1", "10.0.0.8", ""] {
            assert_eq!(address_of(host, &addresses), None, "{host}");
        }
    }
}
