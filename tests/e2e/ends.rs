//! A job ends as its pod did, and its record says what the pod used.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

/// Uses about 20 MiB and some CPU time, however busy the machine is.
const WORK: &str =
    "head -c 20m /dev/zero | tail -c 20m | md5sum; n=0; while [ $((n += 1)) -lt 400000 ]; do :; done; echo started";
const HOG: &str = "exec tail /dev/zero";

fn history(lab: &Lab, flags: &str) -> Result<Value, String> {
    let text = try_run(&format!("kubectl slurm -n {} history -o json {flags}", lab.namespace))?;
    Ok(serde_json::from_str(&text).unwrap())
}

/// Alone and one pod at a time, since an outcome that takes half a second to learn is given up.
#[test]
fn each_end_is_in_sacct_and_in_the_history_with_the_agent_and_without() {
    let lab = Lab::alone();
    let mut expected = Vec::new();
    for node in ["node1", "node2"] {
        let small = json!({ "resources": { "limits": { "memory": "64Mi" } } });
        for (name, script, result) in [
            ("good", WORK.to_owned(), "COMPLETED|0:0|"),
            ("bad", format!("{WORK}; exit 7"), "FAILED|7:0|"),
            ("hog", HOG.to_owned(), "FAILED|"),
            (
                "deleted",
                format!("trap exit TERM; {WORK}; sleep 600 & wait"),
                "CANCELLED by ",
            ),
        ] {
            let pod = lab.create(
                &pod(&format!("{name}-{node}"))
                    .script(&script)
                    .container(small.clone())
                    .gpus(1)
                    .on(node),
            );
            let job = pod.job();
            if name == "deleted" {
                pod.await_start();
                pod.delete();
            }
            let row = accounted(job, "State,ExitCode,SubmitLine");
            let names_pod = row.contains(&format!(" --comment={}/{} ", lab.namespace, pod.name));
            assert!(row.starts_with(result) && names_pod, "{}: {row}", pod.name);
            let comment = until(
                "the comment has the usage",
                || accounted(job, "Comment"),
                |it| it.contains(" cpu="),
            );
            assert_eq!(comment.contains("out of memory"), name == "hog", "{comment}");
            expected.push((pod.name, result.split(['|', ' ']).next().unwrap().to_owned()));
        }
    }
    lab.kubectl("delete pods --all");

    let (owner, stranger) = (format!("owner-{}", lab.namespace), "--as stranger");
    let_edit(&lab, &[&owner]);
    let found = history(&lab, &format!("--as {owner}")).unwrap();
    let items = found["items"].as_array().unwrap();
    let text = |item: &Value, field: &str| item[field].as_str().unwrap().to_owned();
    assert_eq!(
        Vec::from_iter(items.iter().map(|it| (text(it, "name"), text(it, "state")))),
        expected
    );
    for item in items {
        let is_hog = text(item, "name").starts_with("hog");
        let (cpu, peak) = (
            item["cpuSeconds"].as_f64().unwrap(),
            item["peakMemoryMib"].as_u64().unwrap(),
        );
        assert!(is_hog || (0.1..5.0).contains(&cpu), "{item}");
        assert!((if is_hog { 60..80 } else { 20..60 }).contains(&peak), "{item}");
        assert_eq!(
            (&item["gpus"], &item["memoryMib"], item["cause"] == "OOMKilled"),
            (&json!(1), &json!(64), is_hog)
        );
    }
    assert!(
        found["totals"]["pods"] == 8 && found["totals"]["gpuHours"].as_f64() > Some(0.0),
        "{found}"
    );
    let table = run(&format!("kubectl slurm -n {} history", lab.namespace));
    assert!(
        ["FAILED(7)", "FAILED(OOMKilled)", "Total: 8 pods"]
            .iter()
            .all(|part| table.contains(part)),
        "{table}"
    );
    assert_eq!(history(&lab, "--since 2100-01-01").unwrap()["items"], json!([]));
    assert!(history(&lab, stranger).unwrap_err().contains("you may not ask"));
    let elsewhere = run("kubectl slurm -n default history -o json");
    assert!(!elsewhere.contains("hog-node"), "{elsewhere}");
    let direct =
        format!("kubectl get --raw '/api/v1/namespaces/{NAME}/services/https:{NAME}:shims/proxy/v1/history?since=0'");
    assert!(try_run(&direct).unwrap_err().contains("needs a token"));

    lab.stop("slurmdbd");
    assert!(history(&lab, "").unwrap_err().contains("sacct"));
}

#[test]
fn a_gang_takes_its_first_failure_and_completes_only_if_all_do() {
    let lab = Lab::alone();
    // Ends are dated in whole seconds.
    let later = "until [ -e /tmp/go ]; do sleep 0.2; done; sleep 1; exit 3";
    for (gang, scripts, result) in [
        ("good", ["true", "sleep 2"], "COMPLETED|0:0"),
        ("bad", [later, "exit 7"], "FAILED|7:0"),
    ] {
        let member = |(rank, script)| {
            let spec = pod(&format!("{gang}-{rank}")).script(&format!("{WORK}; {script}"));
            lab.create(&spec.key("gang", gang).key("gang-size", "2"))
        };
        let members: Vec<_> = scripts.into_iter().enumerate().map(member).collect();
        if gang == "bad" {
            members[0].await_start();
            members[1].await_phase("Failed");
            lab.kubectl("exec bad-0 -c main -- touch /tmp/go");
        }
        let row = accounted(members[0].job(), "State,ExitCode,Comment");
        assert!(
            row.starts_with(&format!("{result}|{}/{gang} cpu=", lab.namespace)),
            "{row}"
        );
    }
}

#[test]
fn with_the_webhook_down_a_finished_pods_job_is_cancelled() {
    let lab = Lab::alone();
    let waiting = |node: &str| {
        pod(node)
            .on(node)
            .script("trap 'exit 0' USR1; echo started; sleep 600 & wait")
    };
    let pods = ["node1", "node2"].map(|node| lab.create(&waiting(node)));
    let jobs = pods.each_ref().map(|pod| (pod.await_start(), pod.job()).1);
    lab.stop_webhook();
    for (pod, job) in pods.iter().zip(jobs) {
        on(&pod.name, &format!("kill -USR1 $({})", pod.app_check()));
        assert!(accounted(job, "State").starts_with("CANCELLED"));
        pod.await_phase("Succeeded");
    }
}

#[test]
fn enforce_memory_holds_a_pod_to_what_it_was_granted() {
    let lab = Lab::alone();
    lab.configure(&["SLURM_INJECTOR_ENFORCE_MEMORY=true"]);
    let hog = pod("hog")
        .on("node2")
        .script("head -c 300m /dev/zero | tail -c 300m >/dev/null");
    lab.apply(&hog.json);
    let pod = &lab.await_pods(1)[0];
    pod.await_phase("Failed");
    assert!(pod.annotation("granted").contains("64 MiB"));
    assert_eq!(
        pod.field("/status/containerStatuses/0/state/terminated/reason"),
        "OOMKilled"
    );
    lab.apply(&hog.json);
}
