//! The steps that Slurm runs on this node, from the process table.
//!
//! Anyone can give a process any name, so a step is a `slurmstepd` that is root's and is in no pod. It may be in a PID
//! namespace, as under Slurm's `namespace/linux`. Its title has the job's id. Slurm's cgroups would not do: a site need not
//! use them, and Slurm 26.05 does not name them by the id.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::time::Duration;

use procfs::process::Process;
use rustix::io::Errno;

use crate::cgroup::PODS_ROOT;
use crate::process::{self, Patient, Status};

/// More than a node has, MIG devices included. It bounds what a forged list can cost.
const MOST_GPUS: usize = 256;
/// Of a step's processes, so many are searched for one that is a task. They could all hang.
const MOST_TASKS: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    pub job: u32,
    pub is_batch: bool,
    pub age: Duration,
    /// The processes that `slurmstepd` itself has started. A SPANK plugin's helpers are among them.
    pub tasks: Vec<i32>,
}

#[derive(Debug, Default)]
pub struct Steps {
    pub steps: Vec<Step>,
    pub sees_slurmd: bool,
    /// A `slurmstepd` does not say whose it is, as in its first moments, or cannot be read.
    pub has_untitled: bool,
}

impl Steps {
    /// It fails for want of memory or descriptors, since a list that lacked a step would read as a job that is gone.
    /// Any other process that cannot be read has exited.
    pub fn scan() -> io::Result<Self> {
        let (mut found, mut children, mut stepds) = (Self::default(), HashMap::<_, Vec<_>>::new(), Vec::new());
        for entry in std::fs::read_dir("/proc")? {
            let Some(pid) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            let status = match Status::of(pid) {
                Ok(status) => status,
                Err(error) if is_shortage(&error) => return Err(error),
                Err(_) => continue,
            };
            children.entry(status.parent()).or_default().push(pid);
            match program(status.name()) {
                _ if !status.is_of(0) => {}
                "slurmd" => found.sees_slurmd |= is_slurms(pid, "slurmd").unwrap_or(false),
                "slurmstepd" => match is_slurms(pid, "slurmstepd") {
                    Ok(is_slurms) => stepds.extend(is_slurms.then_some(pid)),
                    Err(error) => found.has_untitled |= error.kind() != io::ErrorKind::NotFound,
                },
                _ => {}
            }
        }
        let uptime = process::uptime();
        for pid in stepds {
            let title = Patient::Process(pid).read(move || process::read_text(pid, "cmdline").ok());
            let title = title.flatten().unwrap_or_default();
            match parse_title(&title).zip(process::started(pid)) {
                Some(((job, is_batch), started)) => found.steps.push(Step {
                    job,
                    is_batch,
                    age: uptime.saturating_sub(started),
                    tasks: children.remove(&pid).unwrap_or_default(),
                }),
                // On cgroup v2 this one keeps Slurm's scope alive.
                None if title.contains("\0infinity") => {}
                None => found.has_untitled = true,
            }
        }
        Ok(found)
    }

    /// Jobs outlive `slurmd`, as while it restarts.
    pub fn shows_slurm(&self) -> bool {
        self.sees_slurmd || !self.steps.is_empty()
    }

    pub fn of(&self, job: u32) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.job == job)
    }

    /// Whether it is certain that the job has no task here. A `slurmstepd` can outlast its tasks by seconds.
    pub fn lacks(&self, job: u32) -> bool {
        self.sees_slurmd && !self.has_untitled && self.of(job).all(|step| step.tasks.is_empty())
    }

    /// The steps of the jobs that came to this node within that time.
    pub fn of_new_jobs(&self, within: Duration) -> impl Iterator<Item = &Step> {
        let is_new = move |step: &&Step| self.of(step.job).all(|step| step.age <= within);
        self.steps.iter().filter(is_new)
    }
}

impl Step {
    pub fn processes(&self) -> impl Iterator<Item = Process> {
        self.tasks.iter().filter_map(|pid| Process::new(*pid).ok())
    }

    /// Slurm's numbers for its GPUs, as it told the tasks. Nothing else on a node says which they are.
    pub fn gpus(&self) -> Vec<u32> {
        // A step inherits the batch script's variable, which is about another node.
        let list = self.variable(if self.is_batch {
            "SLURM_JOB_GPUS"
        } else {
            "SLURM_STEP_GPUS"
        });
        let numbers = list.iter().flat_map(|list| list.split(',')).take(MOST_GPUS);
        numbers.filter_map(|number| number.parse().ok()).collect()
    }

    /// Whether it has only shards of those GPUs.
    pub fn has_shards(&self) -> bool {
        self.variable("SLURM_SHARDS_ON_NODE").is_some()
    }

    fn variable(&self, name: &'static str) -> Option<String> {
        let of_task = |&pid: &i32| {
            let read = move || Process::new(pid).ok()?.environ().ok()?.remove(OsStr::new(name));
            Patient::Process(pid).read(read)??.into_string().ok()
        };
        self.tasks.iter().take(MOST_TASKS).find_map(of_task)
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)
    )
}

/// Debian adds `-wlm` to the names, and the kernel ` (deleted)` once an upgrade has replaced the file.
fn program(file_name: &str) -> &str {
    file_name.split(['-', ' ']).next().unwrap_or_default()
}

fn is_slurms(pid: i32, wanted: &str) -> io::Result<bool> {
    let path = std::fs::read_link(format!("/proc/{pid}/exe"))?;
    let name = path.file_name().and_then(|name| name.to_str());
    Ok(name.is_some_and(|name| program(name) == wanted) && !process::read_text(pid, "cgroup")?.contains(PODS_ROOT))
}

/// The job, and whether the step is its batch script.
fn parse_title(title: &str) -> Option<(u32, bool)> {
    let (job, step) = title.split_once(": [")?.1.split_once(['.', ':'])?;
    Some((job.parse().ok()?, step.starts_with("batch")))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_title_tells_the_job() {
        let titles = [
            "[7.batch]",
            "[7.batch stepmgr]",
            "[8.0+1]",
            "[8.extern]",
            "[9:namespace]",
            "[x.0]",
        ];
        assert_eq!(
            titles.map(|title| parse_title(&format!("slurmstepd: {title}"))),
            [
                Some((7, true)),
                Some((7, true)),
                Some((8, false)),
                Some((8, false)),
                Some((9, false)),
                None
            ]
        );
    }

    #[test]
    fn a_process_that_takes_slurms_name_is_no_step_and_spoils_no_scan() {
        for name in [r"slurmstepd", r"slurmd-\377", r"slurmstepd-\377"] {
            let script = format!("printf '{name}' >/proc/$$/comm; echo; read -r _");
            let mut shell = Command::new("sh");
            let shell = shell.arg0("slurmstepd: [4000000000.batch]").args(["-c", &script]);
            let mut impostor = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            impostor.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
            assert_eq!(Steps::scan().unwrap().of(4_000_000_000).count(), 0);
            impostor.wait().unwrap();
        }
    }

    fn steps(ages: &[(u32, u64)]) -> Steps {
        let step = |&(job, seconds): &(u32, u64)| Step {
            job,
            is_batch: false,
            age: Duration::from_secs(seconds),
            tasks: vec![1],
        };
        Steps {
            steps: ages.iter().map(step).collect(),
            sees_slurmd: true,
            has_untitled: false,
        }
    }

    #[test]
    fn a_new_step_does_not_make_an_old_job_new() {
        let steps = steps(&[(1, 600), (1, 0), (2, 1)]);
        let new: Vec<_> = steps.of_new_jobs(Duration::from_secs(5)).map(|step| step.job).collect();
        assert_eq!(new, [2]);
    }

    #[test]
    fn a_step_whose_tasks_were_killed_is_no_sign_of_its_job() {
        let mut aborted = steps(&[(1, 60)]);
        aborted.steps[0].tasks.clear();
        assert!(aborted.lacks(1));
    }

    #[test]
    fn a_job_is_not_gone_where_slurm_cannot_be_seen() {
        assert!(steps(&[(1, 0)]).lacks(2) && !steps(&[(1, 0)]).lacks(1));
        assert!(!Steps::default().lacks(2));
        assert!(
            !Steps {
                has_untitled: true,
                ..steps(&[])
            }
            .lacks(2)
        );
    }
}
