//! Slurm, by its own commands.

use crate::{Lab, eventually, run, try_run, until};

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub id: u32,
    pub state: String,
    pub user: String,
    pub nodes: String,
    pub name: String,
    /// `namespace/pod` for a pod's job, and the namespace for a test's own.
    pub comment: String,
}

/// Every job that is pending, running or completing.
pub fn queue() -> Vec<Job> {
    let rows = eventually("squeue answers", || {
        try_run("squeue --all --noheader --format '%i|%T|%u|%N|%j|%k'")
    });
    let job = |row: &str| {
        let [id, state, user, nodes, name, comment] = row
            .splitn(6, '|')
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .try_into()
            .ok()?;
        Some(Job {
            id: id.parse().ok()?,
            state,
            user,
            nodes,
            name,
            comment,
        })
    };
    rows.lines().filter_map(job).collect()
}

/// A node stays PLANNED until backfill's next pass, even once the job has gone, and `auto` mode leaves such a node to Slurm.
pub(crate) fn await_no_planned_node() {
    until(
        "no node is planned for an earlier test's job",
        || eventually("scontrol answers", || try_run("scontrol --oneliner show node")),
        |nodes| !nodes.contains("+PLANNED"),
    );
}

/// Submits a batch job as a user.
#[track_caller]
pub fn sbatch(user: &str, options: &str, script: &str) -> u32 {
    let command = format!("runuser -u {user} -- sbatch --parsable --chdir /tmp --output /dev/null {options}");
    crate::with_input("head", &command, &format!("#!/bin/sh\n{script}\n"))
        .unwrap()
        .parse()
        .unwrap()
}

/// A new user of the login host and of Slurm, with an empty `.ssh`, and a `bin` that comes first on the user's PATH.
pub fn add_user(login: &str) {
    run(&format!(
        "set -e; flock /run/useradd.lock useradd --create-home --password '*' --shell /bin/bash {login}
        runuser -u {login} -- mkdir /home/{login}/{{.ssh,bin}}; echo 'PATH=$HOME/bin:$PATH' >/home/{login}/.bashrc
        sacctmgr -i add user {login} Account=lab"
    ));
    eventually("Slurm knows the user", || {
        try_run(&format!(
            "cd /tmp; runuser -u {login} -- sbatch --test-only --wrap true"
        ))
    });
}

impl Lab {
    /// Submits a job as alice, and cancels it when the test ends.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> u32 {
        let id = sbatch("alice", &format!("--comment {} {options}", self.namespace), script);
        self.afterwards(move || _ = try_run(&format!("scancel {id}")));
        id
    }

    /// Returns once a batch job holds these GPUs.
    #[track_caller]
    pub fn occupy(&self, node: &str, gpus: u32) -> u32 {
        let id = self.submit(&format!("--nodelist {node} --gres gpu:{gpus}"), "exec sleep 600");
        self.await_job(id, "RUNNING");
        id
    }

    #[track_caller]
    pub fn await_job(&self, id: u32, state: &str) {
        until(
            &format!("job {id} is {state}"),
            || self.job_field(id, "JobState"),
            |seen| seen == state,
        );
    }

    /// A field of `scontrol --details show job`.
    pub fn job_field(&self, id: u32, key: &str) -> String {
        let shown = run(&format!("scontrol --all --details show job {id}"));
        shown
            .split_whitespace()
            .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
            .unwrap_or_default()
            .to_owned()
    }

    /// The jobs of this test's pods that are in the queue.
    pub fn jobs(&self) -> Vec<Job> {
        queue()
            .into_iter()
            .filter(|job| job.comment.starts_with(&format!("{}/", self.namespace)))
            .collect()
    }

    #[track_caller]
    pub fn await_no_jobs(&self) {
        until("no pod's job is in the queue", || self.jobs(), Vec::is_empty);
    }
}
