//! Shards and MIG devices.

use common::slurm::ClusterInfo;
use serde_json::{Value, json};

use crate::site::*;

/// With a node for each of these lists of GRES.
fn site(flags: &[&str], gres: &[&str]) -> Site {
    let node = |(gres, number)| {
        format!("NodeName=node{number} CPUTot=8 RealMemory=8000 Gres={gres} State=IDLE Partitions=main\n")
    };
    let nodes = String::from_iter(gres.iter().zip(1..).map(node));
    Site {
        cluster: Some(ClusterInfo::parse(&nodes, "PartitionName=main Default=YES State=UP")),
        ..Site::new(flags)
    }
}

fn asked(site: &Site, pod: &Value) -> Result<String, String> {
    let admitted = site.create(pod)?;
    assert!(
        !admitted.object["spec"]["containers"][0]["resources"]
            .to_string()
            .contains("nvidia")
    );
    let request = admitted.request();
    assert!(request.gres.is_empty());
    Ok(request.gpus.unwrap().gres.to_string())
}

fn asking(resource: &str, keys: &[(&str, &str)]) -> Value {
    limited(pod(keys), json!({ resource: "1" }))
}

#[test]
fn shards_are_asked_for_by_a_key_or_a_resource_and_never_beside_whole_gpus() {
    let site = site(
        &["--gpu-resources=nvidia.com/gpu=gpu,nvidia.com/gpu.shared=shard"],
        &["gpu:a100:2,shard:a100:8 GresUsed=shard:a100:0(0/4,0/4)"],
    );
    for (pod, gres) in [
        (pod(&[("gres", "shard:2")]), "shard:2"),
        (pod(&[("gres", "SHARD:A100:2")]), "shard:a100:2"),
        (asking("nvidia.com/gpu.shared", &[]), "shard:1"),
        (asking("nvidia.com/gpu.shared", &[("gres", "shard:3")]), "shard:3"),
    ] {
        assert_eq!(asked(&site, &pod).unwrap(), gres);
    }
    let by_key = site.create(&pod(&[("gres", "shard:2")])).unwrap();
    assert_eq!(by_key.request().gpus.unwrap().resource, "nvidia.com/gpu.shared");
    assert!(
        by_key.object["spec"]["containers"][0]["env"]
            .to_string()
            .contains("SLURM_SHARDS_ON_NODE")
    );
    let spanning = site.create(&pod(&[("gres", "shard:5")])).unwrap();
    assert!(by_key.warnings.is_empty() && spanning.warnings[0].contains("no GPU has more than 4"));
    for (pod, words) in [
        (pod(&[("gres", "shard:9")]), "9 shards"),
        (pod(&[("gres", "shard:1,gpu:1")]), "only one of these"),
        (pod(&[("gres", "shard:1"), ("ngpus", "1")]), "only one of these"),
        (asking("nvidia.com/gpu", &[("gres", "shard:1")]), "only one of these"),
        (
            asking("nvidia.com/gpu.shared", &[("gres", "gpu:1")]),
            "only one of these",
        ),
    ] {
        let refusal = asked(&site, &pod).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_mig_resource_finds_slurms_type_for_its_profile() {
    let slice = |gres: &[&str], keys| asked(&site(&[], gres), &asking("nvidia.com/mig-1g.5gb", keys));
    assert_eq!(slice(&["gpu:a100:1,gpu:1g.5gb:7"], &[]).unwrap(), "gpu:1g.5gb:1");
    assert_eq!(
        slice(&["gpu:nvidia_a100_1g.5gb:7"], &[]).unwrap(),
        "gpu:nvidia_a100_1g.5gb:1"
    );
    let two = ["gpu:a100_1g.5gb:7", "gpu:a800_1g.5gb:7"];
    assert!(
        slice(&two, &[])
            .unwrap_err()
            .contains("one of a100_1g.5gb, a800_1g.5gb")
    );
    assert_eq!(
        slice(&two, &[("gpu-type", "a800_1g.5gb")]).unwrap(),
        "gpu:a800_1g.5gb:1"
    );
    assert!(slice(&["gpu:a100:4"], &[]).unwrap_err().contains("one of a100"));
}

#[test]
fn a_plain_gpu_is_kept_from_slices() {
    let plain = |gres: &[&str]| asked(&site(&[], gres), &asking("nvidia.com/gpu", &[]));
    const MIXED: &str = "gpu:a100:3,gpu:1g.5gb:7";
    assert_eq!(plain(&["gpu:a100:4"]).unwrap(), "gpu:1");
    assert_eq!(plain(&[MIXED, "gpu:a100:4"]).unwrap(), "gpu:a100:1");
    // Its job avoids the first node.
    assert_eq!(plain(&[MIXED, "gpu:t4:4"]).unwrap(), "gpu:1");
    for gres in [&["gpu:1g.5gb:7"][..], &[MIXED, "gpu:h100:1,gpu:1g.10gb:7"]] {
        assert!(plain(gres).unwrap_err().contains("could give it MIG devices"));
    }
    let bound = merged(
        asking("nvidia.com/gpu", &[]),
        json!({ "spec": { "nodeName": "node1" } }),
    );
    assert_eq!(asked(&site(&[], &[MIXED, "gpu:t4:4"]), &bound).unwrap(), "gpu:a100:1");
}
