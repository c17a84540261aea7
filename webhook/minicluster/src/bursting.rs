//! The hosts of a Flux instance, which may be those of several MiniClusters.

use common::units::hostlist;

use super::flux::{BROKER_PORT, LeadBroker};
use super::layout::Layout;

/// As ZeroMQ takes it.
pub fn lead_address(layout: &Layout<'_>) -> Option<String> {
    let LeadBroker { address, port, .. } = layout.lead_broker()?;
    let port = port.unwrap_or(BROKER_PORT);
    Some(if address.contains(':') {
        format!("[{address}]:{port}")
    } else {
        format!("{address}:{port}")
    })
}

/// In the order of their ranks.
pub fn hosts(layout: &Layout<'_>) -> String {
    let of = |name: &str, size: u32| format!("{name}-[0-{}]", size.saturating_sub(1)).replace("[0-0]", "0");
    let bursting = layout.spec.flux.bursting.as_ref();
    if let Some(given) = bursting.and_then(|bursting| bursting.hostlist.clone()) {
        return given;
    }
    let first = match layout.lead_broker() {
        Some(lead) => of(&lead.name, lead.size.unwrap_or(0)),
        None => of(&layout.name, layout.greatest),
    };
    let followers = bursting.iter().flat_map(|bursting| &bursting.clusters).enumerate();
    let followers = followers.map(|(number, follower)| {
        let name = follower.name.clone().unwrap_or_else(|| format!("burst-{number}"));
        of(&name, follower.size.unwrap_or(layout.spec.size))
    });
    Vec::from_iter([first].into_iter().chain(followers)).join(",")
}

/// Why this MiniCluster's brokers could not take their places.
pub fn problem(layout: &Layout<'_>) -> Option<String> {
    let (flux, lead) = (&layout.spec.flux, layout.lead_broker());
    let bursting = flux.bursting.as_ref()?;
    let (list, own) = (hosts(layout), |rank| format!("{}-{rank}", layout.name));
    let is_host = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c));
    let Some(hosts) = hostlist::expand(&list).filter(|hosts| hosts.iter().all(|host| is_host(host))) else {
        return Some("flux.bursting does not give a list of hosts: write it as in a-[0-3],b-[0-1]".into());
    };
    let known = std::collections::HashSet::<_>::from_iter(&hosts);
    let is_lead = hosts.first() == Some(&own(0));
    let problems = [
        (
            bursting.hostlist.is_some() && !bursting.clusters.is_empty(),
            "has both hostlist and clusters: use one",
        ),
        (
            bursting.lead_broker.as_ref().is_some_and(|lead| {
                let given = [!lead.address.is_empty(), !lead.name.is_empty(), lead.size > Some(0)];
                given.contains(&true) && (given.contains(&false) || !is_host(&lead.address))
            }),
            "needs an address, a name and a size in leadBroker",
        ),
        (
            known.len() < hosts.len(),
            "names a host twice: give each cluster a name of its own",
        ),
        (
            (0..layout.greatest).any(|rank| !known.contains(&own(rank))),
            "does not list all of this MiniCluster's pods: name it in clusters or hostlist, with its greatest size",
        ),
        (
            is_lead == lead.is_some(),
            "must list the lead's hosts first, and only a follower has a leadBroker",
        ),
        (
            lead.is_some() && flux.curve_cert.is_none(),
            "needs the lead's certificate in flux.curveCert",
        ),
        (
            flux.topology.is_some(),
            "joins every broker to rank 0: remove flux.topology",
        ),
    ];
    let (_, problem) = problems.into_iter().find(|(holds, _)| *holds)?;
    Some(format!("flux.bursting {problem}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::layout::example;

    /// The hosts of a cluster named `sim` of two pods, or its problem.
    fn read(bursting: Value) -> String {
        let cluster =
            example(json!({ "size": 2, "containers": [], "flux": { "bursting": bursting, "curveCert": "c" } }));
        let layout = Layout::of(&cluster);
        problem(&layout).unwrap_or_else(|| hosts(&layout))
    }

    #[test]
    fn the_lead_and_its_followers_list_the_same_hosts() {
        let lead = json!({ "address": "10.0.0.1", "name": "head", "size": 3 });
        assert_eq!(
            read(json!({ "clusters": [{}, { "name": "far", "size": 1 }] })),
            "sim-[0-1],burst-0-[0-1],far-0"
        );
        assert_eq!(
            read(json!({ "leadBroker": lead, "clusters": [{ "name": "sim" }] })),
            "head-[0-2],sim-[0-1]"
        );
        assert_eq!(
            read(json!({ "hostlist": "sim-[0-3],vm[01-02]" })),
            "sim-[0-3],vm[01-02]"
        );
        for (bursting, words) in [
            (json!({ "leadBroker": lead }), "does not list all"),
            (
                json!({ "leadBroker": { "address": "a" } }),
                "an address, a name and a size",
            ),
            (json!({ "hostlist": "vm1,sim-[0-1]" }), "the lead's hosts first"),
            (json!({ "hostlist": "sim-[0-1],\"" }), "a list of hosts"),
            (json!({ "clusters": [{ "name": "sim" }] }), "twice"),
        ] {
            assert!(read(bursting.clone()).contains(words), "{bursting}");
        }
    }
}
