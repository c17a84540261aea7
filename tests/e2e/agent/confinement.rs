//! Cores and memory, at a site that constrains them.

use serde_json::json;
use slurm_injector_tests::*;

const CORES: &str = "sed -n 's/^Cpus_allowed_list:.//p'";

fn cores_of(pod: &Pod) -> String {
    on(agent::NODE, &format!("{CORES} /proc/$({} -o)/status", pod.app_check()))
}

/// Those of the job's batch script.
fn cores_of_job(job: u32) -> String {
    let look = format!(
        "{CORES} /proc/$(pgrep -P $(pgrep -f 'slurmstepd: .[{}]{}.batch'))/status",
        &job.to_string()[..1],
        &job.to_string()[1..]
    );
    eventually("the job runs", || try_on(agent::NODE, &look))
}

fn are_disjoint(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|list| common::units::hostlist::indexes(list).unwrap());
    first.iter().all(|core| !second.contains(core))
}

/// It holds so many MiB, and then waits.
fn hog(name: &str, mebibytes: u32) -> PodSpec {
    let script = format!(
        "(head -c {mebibytes}m /dev/zero; echo started >&2; sleep 600) | tail -c {mebibytes}m >/dev/null & trap exit TERM; wait $!"
    );
    pod(name).script(&script).on(agent::NODE)
}

/// By the exit code, since on cgroup v2 containerd can miss the kernel's event and give no `OOMKilled`.
fn has_a_killed_container(pod: &Pod) -> bool {
    let pod = pod.get();
    let mut statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    statuses.any(|status| status["state"]["terminated"]["exitCode"] == 137)
}

#[test]
fn a_pod_has_its_jobs_cores_and_memory_and_no_more_once_the_site_constrains_them() {
    let lab = Lab::alone();
    let free = lab.create(&hog("free", 100).key("mem", "32Mi"));
    free.await_start();
    let all = cores_of(&free);
    free.delete();
    lab.await_no_jobs();

    lab.afterwards(|| drop(eventually("the queue is empty", || try_lab(&["constrain", "off"]))));
    slurm_injector_tests::lab(&["constrain", "on"]);
    let batch = lab.submit("--nodelist node1 --cpus-per-task 1", "exec sleep 600");
    let batch_cores = cores_of_job(batch);
    lab.afterwards(|| drop(run("scancel --user k8s")));
    let pinned = lab.create(&pod("pinned").on(agent::NODE).script(&format!(
        "echo started $({CORES} /proc/self/status); trap exit TERM; sleep 600 & wait"
    )));
    let cores = pinned.await_start();
    assert_eq!(cores, cores_of_job(pinned.job()));
    assert!(are_disjoint(&cores, &batch_cores), "{cores}, {batch_cores} and {all}");
    pinned.delete();

    let greedy = lab.create(&hog("greedy", 600).key("mem", "64Mi"));
    greedy.await_phase("Failed");
    assert!(has_a_killed_container(&greedy), "{}", greedy.get()["status"]);

    // Each of them would fit.
    let mut pair = hog("pair", 70).key("mem", "100Mi");
    let mut second = pair.json["spec"]["containers"][0].clone();
    second["name"] = "second".into();
    pair.json["spec"]["containers"] = json!([pair.json["spec"]["containers"][0], second]);
    let pair = lab.create(&pair);
    until("one is killed", || has_a_killed_container(&pair), |killed| *killed);
    pair.delete();
    lab.await_no_jobs();

    lab.remove_agent();
    let early = lab.create(&hog("early", 100).key("mem", "32Mi"));
    early.await_start();
    let age = || on(agent::NODE, &format!("ps -o etimes= -p $({} -o)", early.app_check()));
    until("it has been at work", age, |seconds| {
        seconds.trim().parse::<u32>().unwrap() > 5
    });
    agent::start();
    until("it is taken over", || cores_of(&early), |cores| *cores != all);
    assert!(agent::logs().contains("keeps its own limit on memory") && !has_a_killed_container(&early));
    early.delete();
    lab.await_no_jobs();

    let bystander = lab.create(&pod("bystander").unlabelled().on(agent::NODE));
    bystander.await_start();
    assert_eq!(cores_of(&bystander), all);
    lab.reserve_job_cores();
    let left = until(
        "it is off the job's cores",
        || cores_of(&bystander),
        |cores| *cores != all,
    );
    assert!(are_disjoint(&left, &batch_cores), "{left} and {batch_cores}");
    run(&format!("scancel {batch}"));
    until("it has them back", || cores_of(&bystander), |cores| *cores == all);
}
