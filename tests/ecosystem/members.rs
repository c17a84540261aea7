//! The pods in which the stand-in runs, and their Slurm jobs.

use std::collections::BTreeSet;

use serde_json::Value;
use slurm_injector_tests::*;

/// A running pod, with what its stand-in was told.
#[derive(Debug, Clone)]
pub struct Member {
    pub pod: Pod,
    pub job: u32,
    /// `RANK/WORLD_SIZE`.
    pub rank: String,
    /// Each as `NODE:INDEX`.
    pub gpus: Vec<String>,
    container: String,
}

impl Member {
    fn read(lab: &Lab, json: &Value) -> Option<Self> {
        let container = json["spec"]["containers"][0]["name"].as_str()?.to_owned();
        let runs = json["status"]["containerStatuses"][0]["state"]["running"].is_object();
        if !runs || json["metadata"]["deletionTimestamp"].is_string() {
            return None;
        }
        let (pod, node) = (lab.handle(json), json["spec"]["nodeName"].as_str()?);
        let log = pod.log(&container);
        let line = log.lines().find_map(|line| line.strip_prefix("started "))?;
        let told = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name));
        let gpus = told("gpus=")?.split(',').filter(|gpu| *gpu != "void");
        Some(Self {
            job: told("job=")?.parse().ok()?,
            rank: format!("{}/{}", told("rank=")?, told("world=")?),
            gpus: gpus.map(|gpu| format!("{node}:{gpu}")).collect(),
            pod,
            container,
        })
    }

    /// Has the stand-in end its work with success.
    pub fn finish(&self, lab: &Lab) {
        // The container's end can take the command with it, so its status tells nothing.
        _ = lab.try_kubectl(&format!(
            "exec {} -c {} -- touch /tmp/end",
            self.pod.name, self.container
        ));
    }
}

/// Waits until just so many pods run, and the queue holds their running jobs and no other. Returns them by name.
#[track_caller]
pub fn await_members(lab: &Lab, count: usize) -> Vec<Member> {
    let look = || {
        let pods = items(&lab.path("api/v1", "pods"));
        let members: Vec<_> = pods.iter().filter_map(|pod| Member::read(lab, pod)).collect();
        (members, lab.jobs())
    };
    let (members, _) = until(&format!("{count} pods run in their jobs"), look, |(members, queue)| {
        members.len() == count
            && queue.iter().all(|job| job.state == "RUNNING")
            && jobs(members) == queue.iter().map(|job| job.id).collect()
    });
    let gpus: Vec<_> = members.iter().flat_map(|member| &member.gpus).collect();
    assert_eq!(
        BTreeSet::from_iter(&gpus).len(),
        gpus.len(),
        "a GPU is shared: {members:?}"
    );
    members
}

pub fn jobs(members: &[Member]) -> BTreeSet<u32> {
    members.iter().map(|member| member.job).collect()
}

/// Asserts that these are one gang, with these ranks and numbers of GPUs, and returns its job.
#[track_caller]
pub fn assert_gang(members: &[Member], expected: &[(&str, usize)]) -> u32 {
    let seen: Vec<_> = members.iter().map(|it| (it.rank.as_str(), it.gpus.len())).collect();
    assert_eq!(seen, expected, "{members:?}");
    assert_eq!(jobs(members).len(), 1, "{members:?}");
    members[0].job
}

pub fn scancel(job: u32) {
    run(&format!("scancel {job}"));
}

/// Waits until the job waits in the queue, as the only one of the test's pods.
#[track_caller]
pub fn await_queued(lab: &Lab) -> u32 {
    let is_one = |jobs: &Vec<Job>| matches!(&jobs[..], [job] if job.state == "PENDING");
    until("one job waits", || lab.jobs(), is_one)[0].id
}

/// The state in which `sacct` has the job, once that has ended.
#[track_caller]
pub fn final_state(job: u32) -> String {
    let row = || run(&format!("sacct -XnP --jobs {job} --format End,State"));
    let row = until("the job has ended in sacct", row, |row| row.starts_with("20"));
    row.split(['|', ' ']).nth(1).unwrap().to_owned()
}
