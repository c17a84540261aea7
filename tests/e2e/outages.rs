//! Promise 5: an outage stops no running pod. Promises 3 and 4 hold through it.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

/// Running pods: one to stay on each kind of node, one to lose its job where no agent helps, and one to be deleted.
struct Scene {
    lab: Lab,
    stays: Pod,
    beside_agent: Pod,
    victim: Pod,
    leaves: Pod,
    jobs: [u32; 4],
}

impl Scene {
    fn new(lab: Lab) -> Self {
        let specs = [
            pod("stays").on("node2"),
            stubborn("victim").gpus(4).on("node2"),
            pod("leaves"),
            pod("beside-agent").gpus(1).on(agent::NODE),
        ];
        let pods = specs.map(|spec| lab.create(&spec));
        let jobs = pods.each_ref().map(|pod| {
            pod.await_start();
            pod.job()
        });
        let [stays, victim, leaves, beside_agent] = pods;
        Self {
            lab,
            stays,
            beside_agent,
            victim,
            leaves,
            jobs,
        }
    }

    fn outlast_the_lease(&self) {
        throughout(PAST_THE_LEASE, "the apps run", || {
            self.stays.app_runs() && self.beside_agent.app_runs()
        });
    }

    fn assert_recovered(&self) {
        let gone = |job: u32| {
            until("a job is released", queue, |jobs| {
                jobs.iter().all(|other| other.id != job)
            })
        };
        gone(self.jobs[2]);
        assert!(self.stays.app_runs() && !self.leaves.app_runs());
        assert_eq!(jobs_that_ran(&self.stays), [self.jobs[0]]);
        assert_eq!(self.lab.job_field(self.jobs[0], "JobState"), "RUNNING");
    }

    /// An outage of the way to Slurm, during which pods come and go.
    fn lose_slurm(&self, recover: impl FnOnce()) {
        self.leaves.delete();
        let born = [pod("born"), pod("born-gated").by_slurm()].map(|spec| self.lab.create(&spec));
        self.outlast_the_lease();
        assert!(born.iter().all(|pod| !pod.app_runs()));
        recover();
        born.iter().for_each(|pod| drop(pod.await_start()));
        self.assert_recovered();
        // Each srun is two processes.
        let tethers = || run("pgrep --count --full '^srun .*[s]lurm-tether' || true");
        let needed = 2 + born.iter().filter(|pod| pod.node() != agent::NODE).count();
        until(
            "the login host has one tether for each pod without an agent",
            tethers,
            |count| *count == (2 * needed).to_string(),
        );
    }
}

#[test]
fn pods_outlive_sshd_and_a_job_cancelled_meanwhile_is_enforced_on_reconnecting() {
    let scene = Scene::new(Lab::alone());
    let sacrificed = scene.lab.create(&pod("sacrificed").on("node2"));
    sacrificed.await_start();
    scene.lab.stop("sshd");
    run(&format!("scancel {}", sacrificed.job()));
    scene.lose_slurm(|| {
        scene.stays.await_log("slurm-shim", "annot reach the login host");
        scene.lab.start("sshd");
    });
    sacrificed.await_phase("Failed");
}

#[test]
fn pods_outlive_slurmctld() {
    let scene = Scene::new(Lab::alone());
    scene.lab.stop("slurmctld");
    scene.lose_slurm(|| scene.lab.start("slurmctld"));
}

#[test]
fn a_gang_outlives_slurmctld_even_if_it_loses_its_relay_meanwhile() {
    let lab = Lab::alone();
    let members = ["a", "b"].map(|name| lab.create(&pod(name).key("gang", "g").key("gang-size", "2")));
    members.iter().for_each(|pod| drop(pod.await_start()));
    let job = members[0].job();
    lab.stop("slurmctld");
    let relay = "--full '^srun --job-name=[s]lurm-relay'";
    for _ in 0..6 {
        eventually("the relay is started again", || {
            try_on("node1", &format!("pkill -KILL {relay}"))
        });
        let gone = || try_on("node1", &format!("pgrep {relay}")).is_err();
        until("the relay is gone", gone, |gone| *gone);
    }
    lab.start("slurmctld");
    throughout(PAST_THE_LEASE, "the apps run", || members.iter().all(Pod::app_runs));
    assert_eq!(lab.job_field(job, "JobState"), "RUNNING");
    members.iter().for_each(Pod::delete);
    lab.await_job(job, "CANCELLED");
}

#[test]
fn pods_outlive_a_black_hole_and_the_time_limit_holds_inside_it() {
    let scene = Scene::new(Lab::alone());
    let limited = scene.lab.create(&pod("limited").on("node2"));
    limited.await_start();
    let unlimited = limited.annotation("end");
    run(&format!("scontrol update job {} EndTime=now+20", limited.job()));
    until(
        "the limit is on the pod",
        || limited.annotation("end"),
        |end| *end != unlimited,
    );
    scene.lab.afterwards(|| drop(lab(&["mend", "head"])));
    lab(&["cut", "head"]);
    scene.lose_slurm(|| {
        until(
            "nothing of the pods is left on the login host",
            || run("pgrep -fa '[s]lurm-(hold|tether)' || true"),
            String::is_empty,
        );
        limited.await_app_gone();
        lab(&["mend", "head"]);
    });
}

#[test]
fn without_the_webhook_pods_run_on_and_only_labelled_ones_are_refused() {
    let scene = Scene::new(Lab::alone());
    let lab = &scene.lab;
    lab.stop_webhook();
    assert!(
        lab.dry_run(&pod("labelled"))
            .refusal()
            .contains("inject-slurm-job.d-hayashi.dev")
    );
    assert!(lab.dry_run(&pod("opted-out").key("injection", "disabled")).is_ok());
    lab.apply(&pod("bystander").unlabelled().job(json!({})));
    lab.create(&pod("plain").unlabelled()).await_start();
    assert!(
        lab.try_kubectl("annotate pod stays --overwrite k8s-slurm-injector/gpus.0-0=1")
            .unwrap_err()
            .contains("cannot change")
    );

    scene.leaves.delete();
    let next = successor(lab, &scene.victim, "--partition urgent");
    scene.outlast_the_lease();
    assert_no_overlap(lab, next);
    scene.assert_recovered();
    run(&format!("scancel {}", scene.jobs[3]));
    lab.await_job(scene.jobs[3], "CANCELLED");
    assert!(
        scene.beside_agent.log("main").ends_with("terminated\n"),
        "it was evicted, or got no SIGTERM"
    );
    webhook::scale(2);
    lab.create(&pod("born")).await_start();
    scene.victim.await_phase("Failed");
}

#[test]
fn without_the_api_server_pods_run_on_and_preemption_still_overlaps_nothing() {
    let scene = Scene::new(Lab::alone());
    let lab = &scene.lab;
    let next = successor(lab, &scene.victim, "--hold --partition urgent");
    let born = lab.create(&pod("born"));
    scene.leaves.delete();
    lab.afterwards(webhook::replace);
    lab.stop("apiserver");
    run(&format!("scontrol release {next}"));
    scene.outlast_the_lease();
    assert_no_overlap(lab, next);
    lab.start("apiserver");
    born.await_start();
    scene.assert_recovered();
}

#[test]
fn pods_fail_over_to_a_second_login_host() {
    let lab = Lab::alone();
    use_both_login_hosts(&lab);
    let moved = lab.create(&stubborn("moved").gpus(4).on("node2"));
    moved.await_start();
    lab.stop("sshd");
    eventually("the tether is on the second host", || {
        try_on("login2", "pgrep -f '[s]lurm-tether'")
    });
    lab.create(&pod("born")).await_start();
    assert_no_overlap(&lab, successor(&lab, &moved, "--partition urgent"));
    lab.start("sshd");
}
