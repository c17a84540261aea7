//! Slurm's commands, with as much of their output as the product reads.

use std::collections::BTreeMap;

use common::units::hostlist;

use super::{GPUS, Job, KILL_WAIT, Keeper, Slurm, State, node_name};

/// What a command printed when it succeeded, or when it failed.
pub(super) type Printed = Result<String, String>;

const PARTITIONS: &str = "PartitionName=main Default=YES PriorityTier=1 PreemptMode=CANCEL State=UP
PartitionName=urgent Default=NO PriorityTier=10 PreemptMode=CANCEL State=UP";

const OVER_THE_LIMIT: &str = "sbatch: error: AssocMaxSubmitJobLimit
sbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";

impl Slurm {
    /// Runs a command as an administrator would. It must succeed.
    pub fn run(&mut self, line: &str) {
        self.command(&line.split(' ').collect::<Vec<_>>()).unwrap();
    }

    /// Submits another user's batch job, which runs until it is cancelled.
    pub fn sbatch(&mut self, options: &str) -> u32 {
        self.submit("alice", &options.split(' ').collect::<Vec<_>>(), None)
            .unwrap();
        self.last_id
    }

    fn call_controller(&mut self) -> Result<(), String> {
        self.calls += 1;
        let failure = "error: Unable to contact slurm controller (connect failure)";
        if self.controller_is_up {
            Ok(())
        } else {
            Err(failure.to_owned())
        }
    }

    pub(super) fn command(&mut self, words: &[&str]) -> Printed {
        self.call_controller()?;
        // These load the partitions too.
        self.calls += u64::from(matches!(words, ["list_jobs", ..] | [.., "show", "node"]));
        self.squeues += u64::from(words[0] == "list_jobs");
        match *words {
            ["list_jobs", user, ref name @ ..] => Ok(self.list_jobs(user, name.first().copied())),
            ["scontrol", .., "show", "node"] => Ok(self.show_nodes()),
            ["scontrol", .., "show", "partition"] => Ok(PARTITIONS.to_owned()),
            ["scontrol", "show", "config"] => Ok(format!(
                "ClusterName = lab\nKillWait = {KILL_WAIT} sec\nSLURM_VERSION = 24.11.0"
            )),
            ["scontrol", .., "show", "job", id] => self
                .jobs
                .get(&id.parse().unwrap())
                .map(|job| show_job(id, job))
                .ok_or_else(no_such_job),
            ["scontrol", "uhold", id] => self.edit(id, |job| (job.is_held, job.reason) = (true, "JobHeldUser")),
            ["scontrol", "release", id] => self.edit(id, |job| (job.is_held, job.reason) = (false, "None")),
            ["scontrol", "suspend", id] => self.edit(id, |job| job.state = State::Suspended),
            ["scontrol", "update", id, setting] => {
                self.edit(id.trim_start_matches("JobId="), |job| match setting.split_once('=') {
                    Some(("ExcNodeList", nodes)) => _ = job.options.insert("exclude".into(), nodes.into()),
                    Some(("JobName", name)) => _ = job.options.insert("job-name".into(), name.into()),
                    Some(("Dependency", "")) => _ = job.options.remove("dependency"),
                    Some(("Priority", priority)) => job.priority = priority.parse().unwrap(),
                    _ => panic!("the fake Slurm cannot update {setting}"),
                })
            }
            ["scancel", "--signal=USR1", .., id] => self.edit(id, |_| {}),
            ["scancel", "--signal=URG", .., id] => self.edit(id, |job| {
                job.keeper.iter_mut().for_each(|keeper| keeper.is_released = true)
            }),
            ["scancel", id] => {
                self.end(id.parse().unwrap(), State::Cancelled);
                Ok(String::new())
            }
            ["feed_sbatch", _, _, "--test-only", ref options @ ..] => {
                check(&parse_options(options)).map(|()| String::new())
            }
            // The nodes have no driver, so the probe finds no UUID.
            ["probe", ..] if self.blocks_steps => Err("srun: error: timeout waiting for task launch".to_owned()),
            ["probe", _, nodes, ..] => {
                Ok(hostlist::expand(nodes).unwrap().join(" CUDA_VISIBLE_DEVICES=0\n") + " CUDA_VISIBLE_DEVICES=0")
            }
            _ => panic!("the fake Slurm has no command {words:?}"),
        }
    }

    pub(super) fn submit(&mut self, user: &str, options: &[&str], keeper: Option<Keeper>) -> Printed {
        self.call_controller()?;
        let options = parse_options(options);
        check(&options)?;
        if self.put_off.is_some_and(|start| options["job-name"].starts_with(start)) {
            return Err("sbatch: error: try again later".to_owned());
        }
        let own = self
            .jobs
            .values()
            .filter(|job| job.user == user && job.ending.is_none());
        if self.most_jobs < usize::MAX && own.count() >= self.most_jobs {
            return Err(OVER_THE_LIMIT.to_owned());
        }
        (self.last_id, self.needs_scheduling) = (self.last_id + 1, true);
        self.jobs.insert(
            self.last_id,
            Job {
                script: options.get("job-name").cloned().unwrap_or_default(),
                options,
                user: user.to_owned(),
                reason: "None",
                keeper,
                ..Job::default()
            },
        );
        Ok(format!("Submitted batch job {}", self.last_id))
    }

    fn edit(&mut self, id: &str, change: impl FnOnce(&mut Job)) -> Printed {
        change(
            self.jobs
                .get_mut(&id.parse().unwrap())
                .filter(|job| job.ending.is_none())
                .ok_or_else(no_such_job)?,
        );
        self.needs_scheduling = true;
        Ok(String::new())
    }

    /// Lowest first.
    pub(super) fn named(&self, name: &str) -> Vec<u32> {
        self.jobs
            .iter()
            .filter(|(_, job)| job.script == name)
            .map(|(id, _)| *id)
            .collect()
    }

    fn list_jobs(&self, user: &str, name: Option<&str>) -> String {
        let time = |time: Option<i64>| time.map_or("N/A".to_owned(), |time| time.to_string());
        let row = |(id, job): (&u32, &Job)| {
            let (start, end) = (time(job.start), time(job.ending.map(|(_, at)| at).or(job.limit())));
            let preempted = time(
                job.ending
                    .filter(|(state, _)| *state == State::Preempted)
                    .map(|(_, at)| at),
            );
            let numbers: Vec<_> = job.allocation.keys().map(|node| (node + 1).to_string()).collect();
            let nodes = match numbers.as_slice() {
                [] => String::new(),
                [number] => format!("node{number}"),
                _ => format!("node[{}]", numbers.join(",")),
            };
            format!(
                "{id}xnonce|{}|{user}|{start}|{end}|{preempted}|{nodes}|/tmp/tmp.x/{}/{}|{}|\n",
                job.state,
                job.script,
                job.option("job-name"),
                job.reason
            )
        };
        let listed = self
            .jobs
            .iter()
            .filter(|(_, job)| job.user == user && name.is_none_or(|name| name == job.script));
        ["xnonce\n".to_owned()].into_iter().chain(listed.map(row)).collect()
    }

    fn show_nodes(&self) -> String {
        let line = |(index, holders): (usize, &[Option<u32>; _])| {
            let (name, used) = (node_name(index), holders.iter().flatten().count());
            format!(
                "NodeName={name} CPUTot=64 Gres=gpu:a100:{GPUS} GresUsed=gpu:a100:{used} RealMemory=64000 State=MIXED Partitions=main,urgent\n"
            )
        };
        self.holders.iter().enumerate().map(line).collect()
    }
}

fn no_such_job() -> String {
    "error: Invalid job id specified".to_owned()
}

fn parse_options(options: &[&str]) -> BTreeMap<String, String> {
    let pairs = options
        .iter()
        .filter_map(|option| option.trim_start_matches('-').split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The site's only account is `lab`.
fn check(options: &BTreeMap<String, String>) -> Result<(), String> {
    let refusal =
        "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified";
    if options.get("account").is_none_or(|account| account == "lab") {
        Ok(())
    } else {
        Err(refusal.to_owned())
    }
}

fn show_job(id: &str, job: &Job) -> String {
    let (name, state, partition) = (job.option("job-name"), job.state, job.option("partition"));
    let on_node = |(node, gpus): (&usize, &Vec<u32>)| {
        let indexes = Vec::from_iter(gpus.iter().map(u32::to_string)).join(",");
        let gres = if gpus.is_empty() {
            String::new()
        } else {
            format!("gpu:a100:{}(IDX:{indexes})", gpus.len())
        };
        format!("     Nodes={} CPU_IDs=0 Mem=64 GRES={gres}\n", node_name(*node))
    };
    let head = format!(
        "JobId={id} JobName={name}\n   UserId=k8s(1000) GroupId=k8s(1000)\n   Priority=1 Account=lab QOS=normal\n   JobState={state}\n   Partition={partition}\n"
    );
    [head].into_iter().chain(job.allocation.iter().map(on_node)).collect()
}
