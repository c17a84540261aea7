//! `queue`, `why`, `nodes` and `render`, for someone who may edit one namespace.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::{assert_says, listed, slurm, try_slurm};

/// Makes a user of the namespace's name, and returns the flag that acts as that user.
fn researcher(lab: &Lab) -> String {
    let user = &lab.namespace;
    lab.kubectl(&format!(
        "create rolebinding researcher --clusterrole edit --user {user}"
    ));
    eventually("the researcher has rights", || {
        try_slurm(lab, &format!("queue --as {user}"))
    });
    format!("--as {user}")
}

/// The rows of a table, with one space between cells.
fn rows(table: &str) -> String {
    table
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
        .collect()
}

#[test]
fn a_researcher_follows_pods_from_the_queue_to_their_end() {
    let lab = Lab::one_node();
    let (me, node, namespace) = (researcher(&lab), lab.node, &lab.namespace);
    let why = |name: &str| slurm(&lab, &format!("why {name} {me}"));
    assert_says(&slurm(&lab, &format!("queue {me}")), &["No pods under Slurm found"]);
    assert_says(
        &try_slurm(&lab, &format!("queue -A {me}")).unwrap_err(),
        &["error: pods is forbidden"],
    );
    let watched = format!("/tmp/{namespace}");
    let watch = run(&format!(
        "kubectl slurm queue -n {namespace} --watch {me} >{watched} 2>&1 & echo $!"
    ));
    lab.afterwards(move || _ = run(&format!("kill {watch}")));

    let batch = lab.submit(
        &format!("--nodelist {node} --gres gpu:2 --time 30 --job-name sim"),
        "exec sleep 600",
    );
    lab.await_job(batch, "RUNNING");
    let first = lab.create(&pod("first").gpus(1).key("time", "1h").on(node));
    let broken = lab.create(&pod("broken").script("exit 7"));
    let nowhere = lab.create(&pod("nowhere").on("node9"));
    first.await_start();
    // The log can be read before the API server has the phase, by which `why` goes.
    first.await_phase("Running");
    let second = lab.create(&pod("second").gpus(2).key("time", "1h").on(node));
    second.await_annotation("reason", "");
    broken.await_phase("Failed");
    let [job, queued] = [first.job(), second.job()];

    let table = rows(&slurm(&lab, &format!("queue {me}")));
    let (running, pending) = (
        format!("first {job} RUNNING {node} 1 "),
        format!("second {queued} PENDING {node} 2 - "),
    );
    let head = "NAME JOB STATE NODE GPUS TIME STARTS-IN REASON\n";
    assert_says(
        &table,
        &[
            head,
            &running,
            &pending,
            "nowhere - Unqueued - 0 - - no node can give",
            " Failed ",
        ],
    );
    let everyone = listed(&lab, "queue -A");
    let row = everyone
        .iter()
        .find(|row| row["namespace"] == **namespace && row["name"] == "first")
        .unwrap();
    assert_eq!(
        (&row["job"], &row["gpuIndexes"], &row["partition"]),
        (&json!(job), &json!([2]), &json!("main"))
    );
    assert_eq!(listed(&lab, "queue -l no=such"), [] as [Value; 0]);

    assert_says(
        &why("pod/first"),
        &["Pod first is running.", "GPU 2.", "Its time limit runs out in"],
    );
    assert_says(
        &why("second"),
        &[
            &format!("waits in Slurm's queue for {node}, as job {queued}, because"),
            "2 GPUs",
        ],
    );
    assert_says(
        &why("broken"),
        &["failed by itself", "Container main exited with code 7."],
    );
    assert_says(
        &why(&nowhere.name),
        &["waits: no node can give 1 CPU", "selector, affinity"],
    );
    assert_says(&try_slurm(&lab, "why nobody").unwrap_err(), &["not found"]);

    let nodes = format!("nodes {node} {me}");
    assert_says(
        &try_slurm(&lab, &nodes).unwrap_err(),
        &["create rolebinding NAME --role k8s-slurm-injector-viewer"],
    );
    run(&format!(
        "kubectl -n {NAME} create rolebinding {namespace} --role {NAME}-viewer --user {namespace}"
    ));
    let unbind = format!("kubectl -n {NAME} delete rolebinding {namespace}");
    lab.afterwards(move || _ = run(&unbind));
    let table = rows(&eventually("the researcher may see the nodes", || {
        try_slurm(&lab, &nodes)
    }));
    let holders = [
        format!("0,1 a100 batch:sim {batch} alice "),
        format!("2 a100 pod:{namespace}/first {job} k8s "),
    ];
    let free = format!("3 a100 free - - -{}\n", if node == agent::NODE { " yes" } else { "" });
    assert_says(&table, &[&holders[0], &holders[1], &free]);
    assert_eq!(table.lines().count(), 4, "{table}");
    assert_says(
        &try_slurm(&lab, &format!("doctor {me}")).unwrap_err(),
        &["FAIL  webhook", "k8s-slurm-injector-doctor"],
    );

    run(&format!("scancel {job}"));
    second.await_start();
    first.await_phase("Failed");
    let stopped = format!("Slurm job {job} was cancelled");
    assert_says(&why("first"), &["Pod first was stopped", &stopped]);
    first.delete();
    first.await_deleted();
    assert_says(&why("first"), &["is deleted", &stopped]);
    let history = || rows(&run(&format!("cat {watched}")));
    let history = until("the watch shows the deletion", history, |rows| {
        rows.contains(&format!("first {job} Deleted"))
    });
    assert_says(
        &history,
        &[head, &pending, &format!("second {queued} RUNNING {node} 2 ")],
    );
}

#[test]
fn render_shows_the_job_that_a_manifest_then_gets_and_creates_nothing() {
    let lab = Lab::shared();
    let me = researcher(&lab);
    let render = |manifest: &Value, flags: &str| {
        with_input(
            "head",
            &format!("kubectl slurm render -n {} -f - {me} {flags}", lab.namespace),
            &manifest.to_string(),
        )
    };
    let sample = slurm(&lab, &format!("render -f deploy/sample-pod.yaml {me}"));
    let line = "# sbatch --job-name=sample-pod.k8s-INSTALLATION.UID ";
    assert_says(
        &sample,
        &["# Pod/sample-pod\n", line, " --gres=gpu:1 ", "name: slurm-shim"],
    );
    with_input(
        "head",
        &format!("kubectl -n {} create --dry-run=server -f -", lab.namespace),
        &sample,
    )
    .unwrap();

    let labels = json!({ "k8s-slurm-injector/injection": "enabled", "k8s-slurm-injector/qos": "normal" });
    let template = pod("nightly").unlabelled().job(json!({ "activeDeadlineSeconds": 600 }));
    let cron_job = json!({
        "apiVersion": "batch/v1", "kind": "CronJob", "metadata": { "name": "nightly", "labels": labels },
        "spec": { "schedule": "@daily", "jobTemplate": { "spec": template["spec"] } },
    });
    assert_says(
        &render(&cron_job, "").unwrap(),
        &["# CronJob/nightly\n", " --time=10 ", " --qos=normal "],
    );
    assert_says(&render(&pod("plain").unlabelled().json, "").unwrap(), &["not injected"]);
    assert_says(
        &render(&pod("greedy").gpus(99).json, "").unwrap_err(),
        &["Pod/greedy would be refused", "at most 4"],
    );
    let slow = pod("slow").spec(json!({ "terminationGracePeriodSeconds": 600 }));
    assert_says(
        &render(&slow.json, "2>&1").unwrap(),
        &["Warning: terminationGracePeriodSeconds is cut"],
    );
    assert_eq!(lab.kubectl("get pods,jobs,cronjobs --output name"), "");

    let spec = pod("real")
        .key("node", "node2")
        .key("partition", "main")
        .key("mem", "64Mi")
        .key("time", "7");
    let real = lab.create(&spec.clone().key("node-specification-mode", "manual"));
    let rendered = render(&spec.key("node-specification-mode", "manual").json, "-o json").unwrap();
    let rendered: Value = serde_json::from_str(&rendered).unwrap();
    let words: Vec<_> = rendered["items"][0]["sbatch"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(Value::as_str)
        .collect();
    let recorded = || {
        run(&format!(
            "sacct --noheader -PX --jobs {} --format SubmitLine",
            real.job()
        ))
    };
    let recorded = until("Slurm has the job on record", recorded, |line| !line.is_empty());
    // The job's name and its script's file hold the pod's UID.
    let but_the_name = |word: &&str| {
        let is_the_script = word.starts_with("/tmp/") && word.contains("/real.k8s-");
        !word.starts_with("--job-name=real.k8s-") && !is_the_script
    };
    assert_eq!(
        words.into_iter().filter(but_the_name).collect::<Vec<_>>(),
        recorded.split(' ').filter(but_the_name).collect::<Vec<_>>()
    );

    let complete = |words: &str| run(&format!("kubectl __complete slurm {words} 2>/dev/null"));
    assert_eq!(complete(&format!("why -n {} r", lab.namespace)), "real\n:4");
    assert_says(&complete("''"), &["queue\t", "doctor\t"]);
}

#[test]
fn a_pod_that_reaches_the_port_learns_nothing() {
    let lab = Lab::shared();
    let token = |namespace: &str, account: &str| {
        run(&format!(
            "kubectl -n {namespace} create token {account} --audience k8s-slurm-injector/inspection"
        ))
    };
    let viewer = format!("{NAME}-viewer");
    lab.kubectl(&format!("create serviceaccount {viewer}"));
    let (ours, lookalike) = (token(NAME, &viewer), token(&lab.namespace, &viewer));
    let address = get(&format!("/api/v1/namespaces/{NAME}/services/{NAME}"))["spec"]["clusterIP"].clone();
    let status = |path: &str, token: &str| {
        let request = format!("GET {path} HTTP/1.0\r\nx-slurm-injector-token: {token}\r\n\r\n");
        let answer = with_input(
            "node1",
            &format!("openssl s_client -quiet -connect {address}:8444 || true"),
            &request,
        );
        answer.unwrap().split(' ').nth(1).unwrap_or_default().to_owned()
    };
    let asked = [
        ("/v1/nodes", ""),
        ("/v1/nodes", &lookalike),
        ("/v1/checkup", &ours),
        ("/v1/nodes", &ours),
    ];
    assert_eq!(
        asked.map(|(path, token)| status(path, token)),
        ["403", "403", "403", "200"]
    );
}
