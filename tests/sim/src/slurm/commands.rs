//! Slurm's commands, with as much of their output as the product reads.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::units::hostlist;
use tokio::time::Instant;

use super::{GPUS, Job, KILL_WAIT, Keeper, Slurm, State, node_name};
use crate::timeline::Ender;
use crate::{Safeguard, up_to};

/// What a command printed when it succeeded, or when it failed.
pub(super) type Printed = Result<String, String>;

/// Who runs a command.
#[derive(Debug, Clone)]
pub(super) struct Caller {
    pub(super) user: String,
    /// The UID of the pod whose login it is, if it is not the webhook's.
    pub(super) pod: Option<String>,
}

const ADMINISTRATOR: &str = "root";
/// For how long a submission that has timed out can still be on its way.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
const TIMED_OUT: &str = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation";

const PARTITIONS: &str = "PartitionName=main Default=YES PriorityTier=1 PreemptMode=CANCEL State=UP
PartitionName=urgent Default=NO PriorityTier=10 PreemptMode=CANCEL State=UP";

const OVER_THE_LIMIT: &str = "sbatch: error: AssocMaxSubmitJobLimit
sbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)";

impl Slurm {
    /// Runs a command as an administrator would. It must succeed.
    pub fn run(&mut self, line: &str) {
        let caller = Caller {
            user: ADMINISTRATOR.to_owned(),
            pod: None,
        };
        self.obey(&caller, &line.split(' ').collect::<Vec<_>>()).unwrap();
    }

    /// Submits another user's batch job, which runs until it is cancelled or its time is up.
    pub fn sbatch(&mut self, options: &str) -> u32 {
        self.enqueue(new_job(
            "batch",
            parse_options(&Vec::from_iter(options.split(' '))),
            None,
        ))
    }

    fn call_controller(&mut self) -> Result<(), String> {
        self.calls += 1;
        if !self.controller_is_up {
            Err("error: Unable to contact slurm controller (connect failure)".to_owned())
        } else if self.refuses_calls && fastrand::bool() {
            Err("error: RPC rate limit exceeded, please retry momentarily".to_owned())
        } else {
            Ok(())
        }
    }

    pub(super) fn command(&mut self, caller: &Caller, words: &[&str]) -> Printed {
        match *words {
            ["describe_user", user] => return Ok(format!("Uid={} SiteUid=1000 Name={user}", uid(user))),
            ["printenv", "PATH"] => return Ok("/usr/bin".to_owned()),
            _ => {}
        }
        if let Err(why) = self.call_controller() {
            let is_hidden = words[0] == "list_jobs" && self.lacks(Safeguard::ExitStatus);
            return if is_hidden { Ok("xnonce".to_owned()) } else { Err(why) };
        }
        // These load the partitions too.
        self.calls += u64::from(matches!(
            words,
            ["list_jobs", ..] | ["list_rivals"] | [.., "show", "node"]
        ));
        self.squeues += u64::from(words[0] == "list_jobs");
        self.obey(caller, words)
    }

    fn obey(&mut self, caller: &Caller, words: &[&str]) -> Printed {
        let is_webhook = caller.pod.is_none() && caller.user != ADMINISTRATOR;
        match *words {
            ["list_jobs", user, ref name @ ..] => Ok(self.list_jobs(
                user,
                name.first().copied(),
                is_webhook && self.lacks(Safeguard::QueueWatch),
            )),
            ["list_rivals"] => Ok(self.list_rivals()),
            ["scontrol", .., "show", "node"] => Ok(self.show_nodes()),
            ["scontrol", .., "show", "partition"] if self.bars_main => {
                Ok(format!("{PARTITIONS}\nPartitionName=cpu State=UP"))
            }
            ["scontrol", .., "show", "partition"] => Ok(PARTITIONS.to_owned()),
            ["scontrol", "show", "config"] => Ok(format!(
                "ClusterName = lab\nKillWait = {} sec\nPreemptType = preempt/partition_prio\nSLURM_VERSION = 24.11.0",
                KILL_WAIT.as_secs()
            )),
            ["scontrol", "show", "assoc_mgr", users, _] => Ok(format!(
                "UserName={}(1) AdminLevel=None",
                users.trim_start_matches("users=")
            )),
            ["scontrol", .., "show", "job", id] => self
                .jobs
                .get(&id.parse().unwrap())
                .map(|job| show_job(id, job))
                .ok_or_else(no_such_job),
            ["scontrol", "uhold", id] => self.edit(caller, id, |job| (job.is_held, job.reason) = (true, "JobHeldUser")),
            ["scontrol", "release", id] => self.edit(caller, id, |job| (job.is_held, job.reason) = (false, "None")),
            ["scontrol", "suspend", id] => self
                .edit(caller, id, |_| {})
                .inspect(|_| self.suspend(id.parse().unwrap())),
            ["scontrol", "resume", id] => self
                .edit(caller, id, |_| {})
                .inspect(|_| self.resume(id.parse().unwrap())),
            ["scontrol", "update", id, setting] if let Some(name) = setting.strip_prefix("JobName=") => {
                let id = id.trim_start_matches("JobId=");
                self.timeline
                    .edit_job(id.parse().unwrap(), |life, _| life.was_renamed = true);
                self.edit(caller, id, |job| _ = job.options.insert("job-name".into(), name.into()))
            }
            ["scontrol", "update", id, setting] => self.edit(caller, id.trim_start_matches("JobId="), |job| {
                match setting.split_once('=') {
                    Some(("ExcNodeList", nodes)) => _ = job.options.insert("exclude".into(), nodes.into()),
                    Some(("Dependency", "")) => _ = job.options.remove("dependency"),
                    Some(("Priority", priority)) => job.priority = priority.parse().unwrap(),
                    _ => panic!("the fake Slurm cannot update {setting}"),
                }
            }),
            ["scancel", ..] if is_webhook && self.lacks(Safeguard::Reaper) => Ok(String::new()),
            ["scancel", "--signal=URG", .., id] => self.edit(caller, id, |job| {
                job.keeper.iter_mut().for_each(|keeper| keeper.is_released = true)
            }),
            ["scancel", id] | ["scancel", "--quiet", id] => {
                let ender = match &caller.pod {
                    Some(pod) => Ender::Pod(pod.clone()),
                    None if is_webhook => Ender::Webhook,
                    None => Ender::Slurm(State::Cancelled),
                };
                let id = id.parse().unwrap();
                self.jobs.get(&id).map_or(Ok(()), |job| check_owner(caller, job))?;
                self.end(id, State::Cancelled, ender);
                Ok(String::new())
            }
            ["feed_sbatch", _, _, "--test-only", ref options @ ..] => {
                check(&parse_options(options)).map(|()| String::new())
            }
            ["print_gres_conf", _] => Ok(String::new()),
            ["probe", ..] if self.blocks_steps => Err("srun: error: timeout waiting for task launch".to_owned()),
            ["probe", id, nodes, ..] => {
                self.edit(caller, id, |_| {})?;
                let gpu = |node: &String, i| {
                    format!("{node} driver /proc/driver/nvidia/gpus/{i:04}/information:Device Minor: {i}\n")
                };
                let gpus = |node| (0..GPUS).map(move |i| gpu(node, i));
                Ok(hostlist::expand(nodes).unwrap().iter().flat_map(gpus).collect())
            }
            _ => panic!("the fake Slurm has no command {words:?}"),
        }
    }

    pub(super) fn submit(&mut self, user: &str, options: &[&str], keeper: Keeper) -> Printed {
        self.call_controller()?;
        let options = parse_options(options);
        check(&options)?;
        if self.bars_main && options["partition"] == "main" {
            self.refusals += 1;
            return Err("sbatch: error: Batch job submission failed: Invalid qos specification".to_owned());
        }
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
        let job = new_job(user, options, Some(keeper));
        if self.delays_submissions {
            self.late
                .push((Instant::now() + up_to(LONGEST_DELAY) * u32::from(fastrand::bool()), job));
            return Err(TIMED_OUT.to_owned());
        }
        Ok(format!("Submitted batch job {}", self.enqueue(job)))
    }

    fn edit(&mut self, caller: &Caller, id: &str, change: impl FnOnce(&mut Job)) -> Printed {
        let job = self
            .jobs
            .get_mut(&id.parse().unwrap())
            .filter(|job| job.ending.is_none());
        let job = job.ok_or_else(no_such_job)?;
        check_owner(caller, job)?;
        change(job);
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

    fn list_jobs(&self, user: &str, name: Option<&str>, hides_ends: bool) -> String {
        let time = |time: Option<i64>| time.map_or("N/A".to_owned(), |time| time.to_string());
        let row = |(id, job): (&u32, &Job)| {
            let limit = job.limit().filter(|_| !self.lacks(Safeguard::Clock));
            let end = job
                .ending
                .map(|(_, at)| at)
                .or(self.grace_end(job).into_iter().chain(limit).min());
            let (start, end, preempted) = (time(job.start), time(end), time(job.preempted_at));
            let state = if hides_ends && job.state == State::Completing {
                State::Running
            } else {
                job.state
            };
            let numbers: Vec<_> = job.allocation.keys().map(|node| (node + 1).to_string()).collect();
            let nodes = match numbers.as_slice() {
                [] => String::new(),
                [number] => format!("node{number}"),
                _ => format!("node[{}]", numbers.join(",")),
            };
            let priority = u8::from(!job.is_held && job.state != State::Suspended);
            let minutes = job.options.get("time").map_or("UNLIMITED", String::as_str);
            let terms = format!("0;{minutes};{}", job.option("partition"));
            format!(
                "{id}xnonce|{state}|{user}|{start}|{end}|{preempted}|{nodes}|{priority}/{terms}//tmp/tmp.x/{}/{}|{}|\n",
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

    fn list_rivals(&self) -> String {
        let waits = |job: &&Job| job.state == State::Pending && ["None", "Priority", "Resources"].contains(&job.reason);
        let row = |job: &Job| {
            let partition = job.options.get("partition").map_or("main", String::as_str);
            format!("{partition}|{}\n", job.option("nodelist"))
        };
        BTreeSet::from_iter(self.jobs.values().filter(waits).map(row))
            .into_iter()
            .collect()
    }

    fn show_nodes(&self) -> String {
        let cpu = if self.bars_main { ",cpu" } else { "" };
        let line = |(index, holders): (usize, &[Option<u32>; _])| {
            let (name, used) = (node_name(index), holders.iter().flatten().count());
            let state = if self.down.contains(&index) { "DOWN" } else { "MIXED" };
            format!(
                "NodeName={name} CPUTot=64 Gres=gpu:a100:{GPUS} GresUsed=gpu:a100:{used} RealMemory=64000 State={state} Partitions=main,urgent{cpu}\n"
            )
        };
        self.holders.iter().enumerate().map(line).collect()
    }
}

fn new_job(user: &str, options: BTreeMap<String, String>, keeper: Option<Keeper>) -> Job {
    Job {
        script: options.get("job-name").cloned().unwrap_or_default(),
        priority: options.get("partition").is_some_and(|name| name == "urgent").into(),
        options,
        user: user.to_owned(),
        reason: "None",
        keeper,
        ..Job::default()
    }
}

fn uid(user: &str) -> u32 {
    if user == "k8s" {
        1000
    } else {
        1000 + user.bytes().map(u32::from).sum::<u32>()
    }
}

fn check_owner(caller: &Caller, job: &Job) -> Result<(), String> {
    match [ADMINISTRATOR, &job.user].contains(&caller.user.as_str()) {
        true => Ok(()),
        false => Err("error: Access/permission denied".to_owned()),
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
    let number = |option| job.option(option).parse::<u32>().ok();
    let last_cpu =
        number("ntasks-per-node").or(number("ntasks")).unwrap_or(1) * number("cpus-per-task").unwrap_or(1) - 1;
    let on_node = |(node, gpus): (&usize, &Vec<u32>)| {
        let indexes = Vec::from_iter(gpus.iter().map(u32::to_string)).join(",");
        let gres = if gpus.is_empty() {
            String::new()
        } else {
            format!("gpu:a100:{}(IDX:{indexes})", gpus.len())
        };
        format!(
            "     Nodes={} CPU_IDs=0-{last_cpu} Mem=64 GRES={gres}\n",
            node_name(*node)
        )
    };
    let (user, uid) = (&job.user, uid(&job.user));
    let head = format!(
        "JobId={id} JobName={name}\n   UserId={user}({uid}) GroupId={user}({uid})\n   Priority=1 Account=lab QOS=normal\n   JobState={state}\n   Partition={partition}\n"
    );
    [head].into_iter().chain(job.allocation.iter().map(on_node)).collect()
}
