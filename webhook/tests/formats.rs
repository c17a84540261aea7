//! What running pods, jobs and shims of earlier releases hold. A sample here is never edited: add another.

use common::api::Outcome;
use common::api::protocol::{Credentials, CredentialsRequest, CredentialsResponse, Report};
use common::api::request::Request;
use common::k8s::Pod;
use common::slurm::JobName;
use common::slurm::script::{Script, SessionTerms, Site};
use serde_json::{Value, from_value, json, to_value};

#[test]
fn a_pod_of_0_1_is_read_whole() {
    let request = json!({
        "mode": "slurm", "tasks": 2, "cpusPerTask": 3, "memoryMib": 512, "minutes": 90, "partition": "main",
        "gpus": {
            "gres": { "name": "gpu", "type": "a100", "count": 2 }, "resource": "nvidia.com/gpu",
            "variable": "NVIDIA_VISIBLE_DEVICES", "shares": { "main": { "first": 0, "count": 2, "asked": 1 } },
        },
        "gres": [{ "name": "fpga", "count": 1 }], "node": "node1", "name": "run", "exclusive": true,
        "options": { "account": "a", "qos": "q", "reservation": "r", "constraint": "c", "licenses": "l", "wckey": "w", "nice": "1" },
        "gang": { "name": "g", "size": 2 },
    });
    let stored = [
        ("jobid", "7"),
        ("user", "k8s"),
        ("granted", "x"),
        ("end", "1970-01-01T00:01:00Z"),
        ("gang-id", "id"),
        ("rank", "1"),
    ];
    let annotations: Value = stored
        .iter()
        .map(|(name, value)| (format!("k8s-slurm-injector/{name}"), json!(value)))
        .collect();
    let shim = json!({ "name": "slurm-shim", "env": [{ "name": "SLURM_SHIM_REQUEST", "value": request.to_string() }] });
    let pod = json!({
        "metadata": {
            "namespace": "n", "name": "p", "uid": "u",
            "labels": { "k8s-slurm-injector/status": "injected" }, "annotations": annotations,
        },
        "spec": { "initContainers": [shim], "containers": [] },
    });
    let pod = Pod::read(from_value(pod).unwrap()).unwrap();
    assert_eq!(to_value(&pod.request).unwrap(), request);
    assert_eq!(
        (
            pod.annotations.job,
            pod.annotations.end,
            pod.annotations.rank,
            pod.annotations.granted
        ),
        (Some(7), Some(60), Some(1), true)
    );
    assert_eq!(pod.job_name("site"), JobName::parse("run.k8s-site.id"));
}

#[test]
fn the_calls_of_a_0_1_shim_are_understood_and_so_are_our_answers_to_it() {
    assert_eq!(
        from_value::<CredentialsRequest>(json!({ "publicKey": "k", "later": 1 }))
            .unwrap()
            .public_key,
        "k"
    );
    let reports = json!([{ "deferred": "no" }, { "ending": { "job": 7, "reason": null } }, "blind"]);
    assert_eq!(
        from_value::<Vec<Report>>(reports).unwrap(),
        [
            Report::Deferred("no".into()),
            Report::Ending { job: 7, reason: None },
            Report::Blind
        ]
    );
    for proof in [
        json!({ "certificate": "c" }),
        json!({ "ownKey": { "key": "k", "command": "c" } }),
    ] {
        let expected = json!({
            "endpoints": [{ "host": "login", "port": 22 }], "knownHosts": "", "user": "k8s", "proof": proof,
            "renewAt": 1, "submitUntil": 2, "heartbeatSeconds": 3, "stopOnSuspend": true,
        });
        let credentials: Credentials = from_value(expected.clone()).unwrap();
        let sent = to_value(CredentialsResponse::Credentials(credentials)).unwrap();
        assert!(
            expected
                .as_object()
                .unwrap()
                .iter()
                .all(|(field, value)| sent["credentials"][field] == *value),
            "{sent}"
        );
    }
}

#[test]
fn the_hold_script_answers_a_0_1_shim() {
    let site = Site {
        bin_dir: None,
        lease_seconds: 60,
        linger: true,
    };
    let hold = SessionTerms {
        name: &JobName::new("a", "site", "u"),
        pod_uid: "u",
        node: "n",
        submission: None,
        may_cancel: false,
    };
    let script = Script::session(&site, &hold);
    let session = format!(
        "printf '%s\\n' beat submit query attach release | ({})",
        script.as_command()
    );
    let output = std::process::Command::new("sh")
        .args(["-c", &session])
        .output()
        .unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let words: Vec<_> = output
        .lines()
        .filter(|line| line.starts_with("@ksi ") && !line.starts_with("@ksi |"))
        .collect();
    assert_eq!(
        words
            .iter()
            .filter_map(|line| line.split(' ').next_back())
            .collect::<Vec<_>>(),
        ["beat", "jobs", "jobs", "release"]
    );
    assert!(script.for_stdin().contains("/tmp/k8s-slurm-injector.$SLURM_JOB_ID."));
}

#[test]
fn a_users_request_and_an_outcome_keep_their_form() {
    let request = json!({
        "mode": "auto", "tasks": 1, "cpusPerTask": 1, "user": "bob", "enforced": ["qos"], "grace": { "asked": 50, "cap": 20 },
    });
    assert_eq!(
        to_value(from_value::<Request>(request.clone()).unwrap()).unwrap(),
        request
    );
    let outcome: Outcome = from_value(json!({ "at": 1, "code": 137, "cause": "OutOfMemory" })).unwrap();
    assert_eq!(outcome.to_line(), "outcome 1 137 OOMKilled");
    assert_eq!(Outcome::from_line(&outcome.to_line()), Some(outcome));
}
