//! Slurm's signals reach the app.

use serde_json::json;
use slurm_injector_tests::*;

pub(super) fn listening(name: &str) -> PodSpec {
    let traps = r#"for name in USR1 USR2 HUP INT TERM; do trap "echo $name" $name; done"#;
    pod(name)
        .script(&format!("{traps}; echo started; while :; do sleep 600 & wait; done"))
        .spec(json!({ "terminationGracePeriodSeconds": 1 }))
}

#[test]
fn scancels_signals_reach_each_app_once_and_end_no_job_on_either_kind_of_node() {
    let lab = Lab::shared();
    let mut two = listening("two").on(agent::NODE);
    let named = |name| listening("").container(json!({ "name": name })).json["spec"]["containers"][0].take();
    two.json["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(named("second"));
    two.json["spec"]["initContainers"] = json!([named("sidecar")]);
    two.json["spec"]["initContainers"][0]["restartPolicy"] = "Always".into();
    let member = |name| listening(name).key("gang", "g").key("gang-size", "2");
    let pods = [two, listening("plain").on("node2"), member("a"), member("b")].map(|spec| lab.create(&spec));
    pods.iter().for_each(|pod| drop(pod.await_start()));
    pods[0].await_log("second", "started");
    let jobs = [0, 1, 2].map(|n| pods[n].job());
    let member = pods[2..].iter().find(|pod| pod.node() == agent::NODE).unwrap();

    let mut expected = "started\n".to_owned();
    for name in ["USR2", "USR1", "HUP", "INT"] {
        run(&format!(
            "scancel --full --signal {name} {} {} {}",
            jobs[0], jobs[1], jobs[2]
        ));
        expected += &format!("{name}\n");
        for (pod, container) in [(&pods[0], "main"), (&pods[0], "second"), (member, "main")] {
            assert_eq!(pod.await_log(container, name), expected);
        }
    }
    assert_eq!([pods[0].log("sidecar"), pods[1].log("main")], ["started\n"; 2]);
    throughout(4, "the jobs run", || {
        jobs.iter().all(|job| lab.job_field(*job, "JobState") == "RUNNING")
    });
}

#[test]
fn the_key_has_its_signal_sent_ahead_of_the_time_limit_even_if_that_is_sigterm() {
    let lab = Lab::shared();
    let warned = |name: &str| {
        listening(&name.to_lowercase())
            .on(agent::NODE)
            .key("signal", &format!("{name}@600"))
            .key("time", "60")
    };
    let pods = ["USR1", "TERM"].map(|name| (name, lab.create(&warned(name))));
    for (_, pod) in &pods {
        pod.await_start();
        run(&format!("scontrol update job {} TimeLimit=9", pod.job()));
    }
    for (name, pod) in &pods {
        assert_eq!(pod.await_log("main", name), format!("started\n{name}\n"));
    }
    throughout(3, "the pods run on", || {
        pods.iter()
            .all(|(_, pod)| pod.app_runs() && pod.annotation("stopped").is_empty())
    });
}

#[test]
fn the_key_gets_a_warning_wherever_the_pod_may_have_no_agent() {
    let lab = Lab::shared();
    let told = |spec: PodSpec| {
        let command = format!("kubectl -n {} create --dry-run=server -f - 2>&1", lab.namespace);
        with_input("head", &command, &spec.key("signal", "USR1").json.to_string()).unwrap()
    };
    assert!(told(pod("a").on("node2")).contains("it needs the node agent"));
    assert!(told(pod("a")).contains("add the nodeSelector k8s-slurm-injector/slurm-agent"));
    let selector = json!({ "nodeSelector": { "k8s-slurm-injector/slurm-agent": "true" } });
    for spec in [pod("a").on(agent::NODE), pod("a").spec(selector)] {
        assert!(!told(spec).contains("Warning"));
    }
    assert!(
        lab.dry_run(&pod("a").key("signal", "USR3"))
            .refusal()
            .contains("such as `USR1@120`")
    );
}
