//! The corners that the simulation cannot hold still.

use common::slurm::Job;
use serde_json::{from_value, json};

use super::*;

fn quota(name: &str, hard: u64, used: u64, reserved: &str) -> GpuQuota {
    let amount = |count: u64| json!({ "requests.nvidia.com/gpu": count.to_string() });
    let annotations = json!({ common::api::keys::quota::RESERVED: reserved });
    let quota = json!({
        "metadata": { "namespace": "team", "name": name, "annotations": annotations },
        "spec": { "hard": amount(hard) }, "status": { "used": amount(used) },
    });
    read(quota)
}

fn read(quota: serde_json::Value) -> GpuQuota {
    GpuQuota::read(
        from_value(quota).unwrap(),
        &common::flags::parse(&[] as &[&str]).unwrap(),
    )
    .unwrap()
}

fn pod(name: &str, gpus: u64) -> Pod {
    let gpus =
        json!({ "gres": { "name": "gpu", "count": gpus }, "resource": "nvidia.com/gpu", "variable": "", "shares": {} });
    Pod {
        namespace: "team".into(),
        name: name.into(),
        uid: name.into(),
        request: from_value(json!({ "gpus": gpus })).unwrap(),
        ..Pod::default()
    }
}

/// Who may go on, and each ledger that is written, when all the pods ask to be submitted or released.
fn round(quotas: &[GpuQuota], pods: &[Pod], without_room: &[&str]) -> (String, Vec<String>) {
    let pods = Vec::from_iter(pods.iter().cloned().map(Arc::new));
    let ask = |pod: &Arc<Pod>| match pod.annotations.job {
        None => Step::Queue(vec![pod.clone()], None),
        Some(id) => {
            let row = format!("x\n{id}x|PENDING|k8s|N/A|N/A|N/A||a.k8s-i.{}|JobHeldUser|", pod.uid);
            Step::Hold(Job::parse_list(&row).remove(0), false)
        }
    };
    let mut steps = Vec::from_iter(pods.iter().map(ask));
    let inputs = QuotaInputs {
        quotas: &quotas
            .iter()
            .map(|it| (format!("team/{}", it.name).into(), it.clone().into()))
            .collect(),
        pods: &pods,
        queue: &Queue::default(),
        without_room: &without_room.iter().map(|owner| (*owner).to_owned()).collect(),
        is_busy: &|_| false,
        is_being_written: &|_| false,
    };
    let writes = enforce(&mut steps, &inputs).into_values().flatten();
    let words = |(_, ledger): (_, Ledger)| {
        let count = ledger.used.trim_start_matches("requests.nvidia.com/gpu=");
        format!("{count} {}", String::from_iter(ledger.reserved.clone()))
    };
    (
        steps.iter().filter_map(lets_start).collect(),
        writes.map(words).collect(),
    )
}

#[test]
fn a_job_is_submitted_only_once_the_quota_shows_its_reservation() {
    let pods = [pod("a", 2), pod("b", 2), pod("c", 1)];
    assert_eq!(
        round(&[quota("q", 4, 1, "")], &pods, &[]),
        (String::new(), vec!["3 ac".into()])
    );
    assert_eq!(round(&[quota("q", 4, 1, "a,c")], &pods, &[]).0, "ac");
}

#[test]
fn two_jobs_that_are_each_reserved_in_one_of_two_quotas_do_not_block_each_other() {
    let quotas = [quota("p", 1, 0, "a"), quota("q", 1, 0, "b")];
    let (passed, writes) = round(&quotas, &[pod("a", 1), pod("b", 1)], &[]);
    assert_eq!((passed.as_str(), writes), ("", vec!["1 a".to_owned(); 2]));
}

#[test]
fn a_job_with_no_room_yields_to_the_pods_that_may_fill_its_nodes_and_is_released_only_within_the_quota() {
    let mut held = pod("a", 1);
    (held.annotations.job, held.annotations.held) = (Some(7), true);
    for first in [pod("a", 1), held] {
        let pods = [first, pod("b", 1)];
        assert_eq!(
            round(&[quota("q", 1, 0, "a")], &pods, &["a"]),
            (String::new(), vec!["1 b".into()])
        );
        assert_eq!(round(&[quota("q", 1, 0, "b")], &pods, &[]).0, "b");
        assert_eq!(round(&[quota("q", 2, 0, "a,b")], &pods, &[]).0, "ab");
    }
}

#[test]
fn a_pod_counts_against_quotas_on_claims_only_until_kubernetes_counts_its_own() {
    let claiming = |name| {
        let mut pod = pod(name, 1);
        pod.request.gpus.as_mut().unwrap().claims = from_value(json!([{ "class": "gpu.nvidia.com" }])).unwrap();
        Pod {
            gated: Some(Box::default()),
            ..pod
        }
    };
    for name in [
        "gpu.nvidia.com.deviceclass.resource.k8s.io/devices",
        "count/resourceclaims.resource.k8s.io",
    ] {
        let quota = |used| {
            let metadata = json!({ "namespace": "team", "name": "q" });
            [read(
                json!({ "metadata": metadata, "spec": { "hard": { name: "2" } }, "status": { "used": { name: used } } }),
            )]
        };
        let mut pods = ["a", "b", "c"].map(claiming);
        assert_eq!(round(&quota("0"), &pods, &[]).1, [" ab"]);
        (pods[0].gated, pods[0].annotations.granted) = (None, true);
        assert_eq!(round(&quota("1"), &pods, &[]).1, [" b"]);
    }
}
