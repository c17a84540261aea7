//! `--enforce-memory`.

use common::slurm::ClusterInfo;
use serde_json::{Value, json};

use crate::site::*;

fn site(partition: &str) -> Site {
    let mut site = Site::new(&["--enforce-memory"]);
    let partitions = ClusterInfo::parse("", &format!("PartitionName=main Default=YES {partition}")).partitions;
    site.cluster.as_mut().unwrap().partitions = partitions;
    site
}

/// Each container is `REQUEST/LIMIT`, and either may be empty.
pub fn with(keys: &[(&str, &str)], containers: &[&str]) -> Value {
    let container = |(name, amounts): (usize, &&str)| {
        let amounts = ["requests", "limits"].into_iter().zip(amounts.split('/'));
        let set = amounts.filter(|(_, amount)| !amount.is_empty());
        let resources: Value = set.map(|(kind, amount)| (kind, json!({ "memory": amount }))).collect();
        json!({ "name": format!("c{name}"), "resources": resources })
    };
    let containers: Value = containers.iter().enumerate().map(container).collect();
    merged(pod(keys), json!({ "spec": { "containers": containers } }))
}

/// The job's MiB, and the apps' limits.
fn limits(site: &Site, pod: &Value) -> String {
    let admitted = site.create(pod).unwrap();
    assert_eq!(site.create(&admitted.object).unwrap().object, admitted.object);
    let limit = |app: &Value| {
        app["resources"]["limits"]["memory"]
            .as_str()
            .unwrap_or("none")
            .to_owned()
    };
    let apps = admitted.object["spec"]["containers"]
        .as_array()
        .unwrap()
        .iter()
        .map(limit);
    format!(
        "{}: {}",
        admitted.request().memory_mib.unwrap_or(0),
        Vec::from_iter(apps).join(" ")
    )
}

#[test]
fn the_containers_limits_come_to_the_jobs_memory() {
    let (site, gib) = (site("DefMemPerCPU=64"), [("mem", "1G")]);
    for (pod, expected) in [
        (with(&[("ncpus", "2")], &["/"]), "128: 128Mi"),
        (with(&gib, &["/"]), "1024: 1024Mi"),
        (with(&[], &["100Mi/2Gi"]), "100: 100Mi"),
        (with(&gib, &["100Mi/200Mi"]), "1024: 200Mi"),
        (with(&gib, &["24Mi/", "/", "/"]), "1024: 24Mi 500Mi 500Mi"),
        (with(&gib, &["24Mi/", "200Mi/"]), "1024: 424Mi 600Mi"),
        (with(&[], &["100Mi/", "/"]), "132: 100Mi 32Mi"),
    ] {
        assert_eq!(limits(&site, &pod), expected);
    }
    assert_eq!(limits(&Site::new(&[]), &with(&gib, &["/"])), "1024: none");
}

#[test]
fn an_init_container_has_what_the_sidecars_before_it_leave() {
    let sidecar = json!({ "name": "s", "restartPolicy": "Always", "resources": { "requests": { "memory": "24Mi" } } });
    let pod = merged(
        with(&[("mem", "1G")], &["/"]),
        json!({ "spec": { "initContainers": [sidecar, { "name": "i" }] } }),
    );
    assert_eq!(limits(&site(""), &pod), "1024: 1000Mi");
    let admitted = site("").create(&pod).unwrap().object;
    assert_eq!(
        admitted["spec"]["initContainers"][3]["resources"]["limits"]["memory"],
        "1000Mi"
    );
}

#[test]
fn a_default_of_the_whole_node_is_no_limit_and_says_so() {
    let admitted = site("DefMemPerNode=UNLIMITED").create(&pod(&[])).unwrap();
    assert!(admitted.request().memory_mib.is_none() && admitted.warnings[0].contains("no memory limit"));
    assert_eq!(
        limits(
            &site("DefMemPerCPU=1 JobDefaults=DefMemPerGPU=300"),
            &with(&[("ngpus", "2")], &["/"])
        ),
        "600: 600Mi"
    );
}
