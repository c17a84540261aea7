//! A job's memory at a site with `ConstrainRAMSpace`. The nodes have 64,000, 64,000 and 8,000 MiB.

use std::sync::Arc;

use common::api::keys::node::AGENT;
use common::api::layout::Layout;
use common::slurm::ClusterInfo;
use serde_json::{Value, json};
use slurm_injector_admission::rules::{Rule, RuleSet};

use crate::memory::with;
use crate::site::*;

fn site_with(flags: &[&str], partition: &str) -> Site {
    let mut site = Site::new(flags);
    let partitions = ClusterInfo::parse("", &format!("PartitionName=main Default=YES {partition}")).partitions;
    site.cluster.as_mut().unwrap().partitions = partitions;
    site.constraining_cluster = site.cluster.clone();
    for node in site.nodes.values_mut().map(Arc::make_mut) {
        node.labels = [(AGENT.into(), "true".into()), ("name".into(), node.name.clone())].into();
        node.open = true;
    }
    site
}

fn site() -> Site {
    site_with(&[], "DefMemPerCPU=64")
}

/// The job's MiB or 0, and the warning if `told` is not empty.
#[track_caller]
fn assert_job(site: &Site, pod: &Value, mib: u64, told: &str) {
    let admitted = site.create(pod).unwrap();
    assert_eq!(site.create(&admitted.object).unwrap().object, admitted.object);
    assert_eq!(admitted.request().memory_mib.unwrap_or(0), mib, "{pod}");
    let warnings = admitted.warnings.join("\n");
    assert!(
        warnings.contains(told) && warnings.is_empty() == told.is_empty(),
        "{warnings}"
    );
}

#[test]
fn a_job_asks_for_its_pods_limits_and_a_pod_without_one_is_told_what_it_is_held_to() {
    for (pod, mib, told) in [
        (with(&[], &["100Mi/1Gi"]), 1024, ""),
        (with(&[], &["100Mi/1Gi", "/24Mi"]), 1048, ""),
        (
            with(&[], &["100Mi/1Gi", "24Mi/"]),
            1048,
            "container c1 has no memory limit",
        ),
        (with(&[], &["100Mi/"]), 100, "held to 100 MiB"),
        (with(&[], &["100Mi/0"]), 100, "container c0 has no memory limit"),
        (
            with(&[("ncpus", "2")], &["/"]),
            0,
            "held to 128 MiB of memory, and killed if it uses more: it names no",
        ),
        (with(&[("mem", "2G")], &["100Mi/1Gi"]), 2048, ""),
        (with(&[("mem", "200M")], &["100Mi/1Gi"]), 1024, ""),
        (with(&[("mem", "200M")], &["/"]), 200, ""),
    ] {
        assert_job(&site(), &pod, mib, told);
    }
    assert_job(&site_with(&[], "DefMemPerNode=UNLIMITED"), &with(&[], &["/"]), 0, "");
}

#[test]
fn a_pod_level_limit_binds_its_containers_and_the_overhead_is_added() {
    let spec = json!({ "resources": { "limits": { "memory": "1Gi" } }, "overhead": { "memory": "6Mi" } });
    for (containers, mib) in [
        (["100Mi/", "/"], 1030),
        (["100Mi/800Mi", "100Mi/800Mi"], 1030),
        (["100Mi/200Mi", "100Mi/200Mi"], 406),
    ] {
        assert_job(
            &site(),
            &merged(with(&[], &containers), json!({ "spec": spec })),
            mib,
            "",
        );
    }
}

#[test]
fn a_job_is_no_larger_where_slurm_holds_no_job_to_its_memory() {
    let mut unconstrained = site();
    unconstrained.constraining_cluster = None;
    assert_job(&unconstrained, &with(&[], &["100Mi/1Gi"]), 100, "");
    assert_job(&unconstrained, &with(&[], &["/"]), 0, "");
}

#[test]
fn while_no_node_has_the_agent_a_job_still_asks_for_the_limit_and_no_pod_is_warned() {
    let mut without_agents = site();
    for node in without_agents.nodes.values_mut() {
        Arc::make_mut(node).labels.clear();
    }
    assert_job(&without_agents, &with(&[], &["100Mi/1Gi"]), 1024, "");
    assert_job(&without_agents, &with(&[], &["/"]), 0, "");
}

#[test]
fn a_job_asks_for_the_limit_while_slurm_does_not_answer() {
    let mut site = site();
    site.cluster = None;
    assert_job(&site, &with(&[], &["100Mi/1Gi"]), 1024, "");
}

#[test]
fn a_limit_that_cannot_be_had_is_cut_to_what_the_pods_nodes_and_partition_give() {
    let (huge, told) = (with(&[], &["100Mi/1Ti"]), "limits come to 1048576 MiB, which no node");
    assert_job(&site(), &huge, 64000, told);
    for spec in [
        json!({ "nodeSelector": { "name": "third" } }),
        json!({ "nodeName": "third" }),
    ] {
        assert_job(&site(), &merged(huge.clone(), json!({ "spec": spec })), 8000, told);
    }
    assert_job(&site(), &with(&[("gres", "fpga")], &["100Mi/1Ti"]), 8000, told);
    assert_job(&site_with(&[], "MaxMemPerNode=5000"), &huge, 5000, told);
    assert_job(&site_with(&[], "MaxMemPerCPU=100"), &huge, 8000, told);
    let mut cordoned = site();
    for node in cordoned.nodes.values_mut().map(Arc::make_mut) {
        node.open = node.name == "third";
    }
    assert_job(&cordoned, &huge, 8000, told);
}

#[test]
fn a_gang_still_finds_its_nodes_and_a_replacement_its_place() {
    let member = |size, per_node| {
        let keys = [("gang", "g"), ("gang-size", size), ("gang-pods-per-node", per_node)];
        with(&keys, &["100Mi/40000Mi"])
    };
    assert_job(&site(), &member("2", "1"), 40000, "");
    assert_job(&site(), &member("3", "1"), 8000, "held to 8000 MiB");
    assert_job(&site(), &member("4", "2"), 32000, "held to 32000 MiB");
    let [raised, plain] = [site(), Site::new(&[])].map(|site| site.create(&member("2", "1")).unwrap().request());
    for (first, replacement) in [(&raised, &plain), (&plain, &raised)] {
        assert!(Layout::new([first]).needs().all(|need| need.is_that_of(replacement)));
    }
}

#[test]
fn the_sites_flags_and_rules_keep_their_say() {
    let (burstable, unnamed) = (with(&[], &["100Mi/1Gi"]), with(&[], &["/"]));
    let flagged = |flag| site_with(&[flag], "DefMemPerCPU=64");
    assert_job(&flagged("--enforce-memory"), &burstable, 100, "");
    assert_job(&flagged("--omit-memory"), &burstable, 0, "held to 64 MiB");
    assert_job(&flagged("--omit-memory"), &with(&[], &["/32Mi"]), 0, "");
    assert_job(&flagged("--default-memory=300M"), &unnamed, 300, "held to 300 MiB");

    let ruled = |spec: Value| {
        let mut site = site();
        let rule = Rule::read(
            "rule",
            &merged(spec, json!({ "match": { "namespaces": ["team"] } })),
            &site.settings,
        );
        site.rules.set = Arc::new(RuleSet::new([Arc::new(rule.unwrap())], &Default::default()));
        site
    };
    let enforcing = ruled(json!({ "slurm": { "enforce": { "mem": "200M" } } }));
    assert_job(&enforcing, &burstable, 200, "a PodRule sets");
    assert_job(
        &ruled(json!({ "limits": { "maxMemory": "1Gi" } })),
        &burstable,
        1024,
        "",
    );
}
