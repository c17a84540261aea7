//! The simulation's fake Slurm must answer the product's scripts as the lab's does.

use std::cell::RefCell;

use common::api::request::{Gang, Gpus, Request, SlurmOption};
use common::slurm::reply::{Answers, Message, Reader};
use common::slurm::sbatch::{Nodes, Submission, SubmitOutcome};
use common::slurm::script::{Script, SessionTerms, Site};
use common::slurm::{Allocation, ClusterInfo, Config, Job, JobName};
use common::units::{Gres, hostlist};
use sim::slurm::{Session, Slurm};
use slurm_injector_tests::*;

const SITE: Site = Site {
    bin_dir: None,
    lease_seconds: 300,
    linger: true,
};
const AS_K8S: &str = "runuser -u k8s --";

/// Sends each script to the lab's Slurm and to the fake.
struct Both {
    lab: Lab,
    fake: RefCell<Slurm>,
}

impl Both {
    fn new(lab: Lab) -> Self {
        lab.afterwards({
            let owner = lab.namespace.clone();
            move || {
                _ = try_run(&format!(
                    "squeue -h -u k8s -o '%i %j' | awk '/{owner}/ {{ print $1 }}' | xargs -r scancel"
                ))
            }
        });
        Self {
            lab,
            fake: Slurm::new(2).into(),
        }
    }

    /// For another installation than the lab's, whose reaper therefore leaves it alone.
    fn job_for(&self, label: &str, pod: &str, gpus: u64) -> Submission {
        let gres = Gres {
            name: "gpu".into(),
            kind: None,
            count: gpus,
        };
        let gpus = (gpus > 0).then(|| Gpus {
            gres,
            resource: String::new(),
            variable: String::new(),
            shares: [].into(),
            claims: Vec::new(),
        });
        Submission {
            name: JobName::new(label, "fake", &self.lab.namespace),
            pods: vec![pod.into()],
            comment: String::new(),
            request: Request {
                tasks: 1,
                cpus_per_task: 1,
                gpus,
                partition: Some("main".into()),
                ..Request::default()
            },
            nodes: Nodes::Exactly("node1".into()),
        }
    }

    /// Side 0 is the lab.
    fn run_on(&self, side: usize, script: &Script) -> Answers {
        let input = script.for_stdin();
        self.fake.borrow_mut().tick();
        Answers::parse(&match side {
            0 => with_input("head", &format!("{AS_K8S} /bin/sh -s; true"), &input).unwrap(),
            _ => self.fake.borrow_mut().run_script("k8s", &input),
        })
    }

    fn submit(&self, site: &Site, job: &Submission) -> SubmitOutcome {
        let script = Script::new(site).submit_in_order(site, site.lease_seconds, [job]);
        let [real, fake] = [0, 1].map(|side| SubmitOutcome::read(&self.run_on(side, &script), &job.name));
        assert_eq!(real, fake);
        real
    }

    fn find(&self, side: usize, job: &Submission) -> Vec<Job> {
        let mut jobs = Job::parse_list(
            self.run_on(side, &Script::new(&SITE).list_jobs("k8s"))
                .get("jobs k8s")
                .unwrap(),
        );
        jobs.retain(|found| found.name == job.name);
        jobs
    }

    /// Runs a command in which `ID` stands for the job.
    fn command(&self, job: &Submission, line: &str) -> [String; 2] {
        [0, 1].map(|side| {
            let line = line.replace("ID", &self.find(side, job)[0].id.to_string());
            self.run_on(side, &Script::new(&SITE).ask("it", line.split(' ')))
                .get("it")
                .unwrap()
                .to_owned()
        })
    }

    /// Waits until each has exactly one such job, and returns what the product reads of it, on which they must agree.
    #[track_caller]
    fn await_state(&self, job: &Submission, state: &str, reason: Option<&str>) {
        let [real, fake] = [0, 1].map(|side| {
            let fits =
                |found: &Job| found.state.as_ref() == state && reason.is_none_or(|_| found.reason.as_deref() == reason);
            let found = until(
                &format!("side {side} shows {state}"),
                || self.find(side, job),
                |all| matches!(&all[..], [one] if fits(one)),
            );
            (found[0].phase(), hostlist::expand(&found[0].nodes))
        });
        assert_eq!(real, fake);
    }
}

#[test]
fn jobs_queue_run_and_end_alike() {
    let both = Both::new(Lab::both_nodes());
    let (first, second) = (both.job_for("first", "none", 3), both.job_for("second", "none", 2));
    for job in [&first, &first, &second] {
        both.submit(&SITE, job);
        both.await_state(&first, "RUNNING", None);
    }
    let [real, fake] = both
        .command(&first, "scontrol --local --all --details show job ID")
        .map(|shown| {
            let held = Allocation::parse(&shown, "node1").unwrap();
            (
                held.name,
                held.running,
                held.partition,
                held.account,
                held.qos,
                held.cpus,
                held.gres,
            )
        });
    assert_eq!(real, fake);

    both.await_state(&second, "PENDING", Some("Resources"));
    both.command(&second, "scontrol uhold ID");
    both.command(&first, "scancel --signal=URG --ctld --batch ID");
    both.await_state(&first, "CANCELLED", None);
    both.await_state(&second, "PENDING", Some("JobHeldUser"));
    both.command(&second, "scontrol release ID");
    both.await_state(&second, "RUNNING", None);

    let mut gang = both.job_for("gang", "none", 4);
    (gang.request.gang, gang.nodes) = (
        Some(Gang {
            name: "g".into(),
            size: 2,
        }),
        Nodes::AnyBut(Vec::new()),
    );
    both.submit(&SITE, &gang);
    both.await_state(&gang, "PENDING", None);
    run(&format!("scontrol suspend {}", both.find(0, &second)[0].id));
    let id = both.find(1, &second)[0].id;
    both.fake.borrow_mut().run(&format!("scontrol suspend {id}"));
    both.await_state(&second, "SUSPENDED", None);
    both.command(&second, "scancel ID");
    both.await_state(&second, "CANCELLED", None);
    both.await_state(&gang, "RUNNING", None);
}

#[test]
fn excluded_nodes_and_a_cancellation_in_the_queue_work_alike() {
    let both = Both::new(Lab::both_nodes());
    let blocker = both.job_for("blocker", "none", 4);
    both.submit(&SITE, &blocker);
    both.await_state(&blocker, "RUNNING", None);
    let [moved, cancelled] = ["moved", "cancelled"].map(|name| Submission {
        nodes: Nodes::AnyBut(vec!["node2".into()]),
        ..both.job_for(name, "none", 1)
    });
    for job in [&moved, &cancelled] {
        both.submit(&SITE, job);
        both.await_state(job, "PENDING", None);
    }
    both.command(&cancelled, "scancel ID");
    both.await_state(&cancelled, "CANCELLED", None);
    both.command(&moved, "scontrol update JobId=ID ExcNodeList=");
    both.await_state(&moved, "RUNNING", None);
}

#[test]
fn a_keeper_outlasts_its_lease_and_a_preemption_only_while_its_pod_has_processes() {
    let both = Both::new(Lab::alone());
    let plain = both.lab.create(&pod("plain").unlabelled().on("node1"));
    plain.await_start();
    both.fake.borrow_mut().sandboxes.insert(plain.uid.clone());
    let (kept, lapsed) = (both.job_for("kept", &plain.uid, 4), both.job_for("lapsed", "none", 0));
    for job in [&kept, &lapsed] {
        both.submit(
            &Site {
                lease_seconds: 3,
                ..SITE
            },
            job,
        );
    }
    both.await_state(&lapsed, "CANCELLED", None);
    both.await_state(&kept, "RUNNING", None);

    let options = "--partition=urgent --nodelist=node1 --gres=gpu:4";
    both.lab.submit(options, "true");
    both.fake.borrow_mut().sbatch(options);
    both.await_state(&kept, "COMPLETING", None);
    plain.delete();
    both.fake.borrow_mut().sandboxes.clear();
    both.await_state(&kept, "PREEMPTED", None);
}

#[test]
fn the_cluster_and_a_refusal_read_alike() {
    let both = Both::new(Lab::shared());
    let show = |what| ["scontrol", "--all", "--oneliner", "--details", "show", what];
    let script = Script::new(&SITE)
        .ask("nodes", show("node"))
        .ask("partitions", show("partition"));
    let script = script.ask("config", ["scontrol", "show", "config"]);
    let [real, fake] = [0, 1].map(|side| {
        let answers = both.run_on(side, &script);
        let info = ClusterInfo::parse(answers.get("nodes").unwrap(), answers.get("partitions").unwrap());
        let default = info.partitions.into_iter().find(|partition| partition.default);
        let nodes = Vec::from_iter(
            info.nodes
                .into_values()
                .map(|node| (node.name, node.cpus, node.memory_mib, node.gres)),
        );
        (
            nodes,
            default,
            Config::parse(answers.get("config").unwrap()).unwrap().kill_wait_seconds,
        )
    });
    assert_eq!(real, fake);

    let mut job = both.job_for("refused", "none", 0);
    job.request.options.insert(SlurmOption::Account, "nobody".into());
    assert!(matches!(both.submit(&SITE, &job), SubmitOutcome::Refused(_)));
}

#[test]
fn a_session_says_the_same_from_submit_to_the_jobs_end() {
    let both = Both::new(Lab::shared());
    let plain = both.lab.create(&pod("plain").unlabelled().on("node1"));
    plain.await_start();
    let job = both.job_for("session", &plain.uid, 0);
    let terms = SessionTerms {
        name: &job.name,
        pod_uid: &plain.uid,
        node: "node1",
        submission: Some((&job, common::now() + 300)),
        may_cancel: true,
    };
    let command = Script::session(&SITE, &terms).as_command();

    let (dir, name) = (format!("/tmp/{}", both.lab.namespace), &job.name);
    let shim = format!(
        "set -e; mkdir {dir}; cd {dir}; cat >command; touch out
        after() {{ timeout 60 sh -c \"until $1; do sleep 0.1; done\"; }}
        {{
          echo submit; after 'squeue -h -t R -n {name} | grep -q .'
          echo attach; after 'grep -q attached out'
          echo beat; after 'grep -q beat out'
          scancel -n {name}; after 'grep -q detached out'
        }} | {AS_K8S} setsid --wait sh -c \"$(cat command)\" >out || true
        cat out"
    );
    let real = with_input("head", &shim, &command).unwrap();

    let mut session = Session::start("k8s", &command);
    let mut fake = session.obey(&mut both.fake.borrow_mut(), "submit");
    let id = until(
        "the fake's job runs",
        || both.find(1, &job),
        |jobs| jobs[0].state.as_ref() == "RUNNING",
    )[0]
    .id;
    let slurm = &mut *both.fake.borrow_mut();
    fake.extend(["attach", "beat"].map(|line| session.obey(slurm, line)));
    slurm.run(&format!("scancel {id}"));
    fake += session.signals(slurm);

    let [real, fake] = [real, fake].map(|output| {
        let mut reader = Reader::default();
        let describe = |message| match message {
            Message::Answer(answer) => format!("{} {}", answer.code, answer.tag),
            other => format!("{other:?}"),
        };
        let mut said = Vec::from_iter(output.lines().filter_map(|line| reader.read(line)).map(describe));
        // Slurm sends several signals.
        said.dedup();
        said
    });
    assert_eq!((real.len(), &real), (7, &fake));
}
