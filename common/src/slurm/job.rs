//! A job as `squeue` lists it, and the name that ties it to its pod.

use std::fmt;

use crate::Epoch;
use crate::api::StopReason;
use crate::units::duration;

/// `LABEL.k8s-INSTALLATION.OWNER`: for people, for the reaper, and for the pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JobName {
    label: String,
    pub installation: String,
    /// The pod's UID, or a gang's id.
    pub owner: String,
}

impl JobName {
    /// The label loses every character that could mean something to Slurm's options or to our parsers.
    pub fn new(label: &str, installation: &str, owner: &str) -> Self {
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || "._-".contains(c) {
                c
            } else {
                '_'
            }
        };
        let label = label.chars().take(64).map(plain).collect();
        Self {
            label,
            installation: installation.to_owned(),
            owner: owner.to_owned(),
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (rest, owner) = name.rsplit_once('.')?;
        let (label, mark) = rest.rsplit_once('.')?;
        Some(Self::new(label, mark.strip_prefix("k8s-")?, owner))
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.k8s-{}.{}", self.label, self.installation, self.owner)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Job {
    pub id: u32,
    /// As we submitted it.
    pub name: JobName,
    /// Slurm calls it something else now.
    pub renamed: bool,
    pub user: String,
    pub state: JobState,
    pub reason: Option<String>,
    /// A host list.
    pub nodes: String,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    pub preempted: bool,
    /// Its priority is 0, as after `scontrol hold` or `scontrol suspend`.
    pub is_held: bool,
    /// How often Slurm has put it back in the queue.
    pub restarts: u32,
    /// Its time limit, as `1h30m` or `unlimited`.
    pub limit: Option<String>,
    /// Several, with commas, while it waits in all of them.
    pub partition: Option<String>,
}

/// Slurm's word for a job's state. It reads and prints as `squeue` writes it.
#[derive(Debug, Clone, PartialEq, Eq, strum::AsRefStr, strum::Display, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum JobState {
    Pending,
    Configuring,
    Running,
    Suspended,
    Completing,
    Completed,
    Failed,
    OutOfMemory,
    StageOut,
    Revoked,
    Cancelled,
    Preempted,
    Timeout,
    Deadline,
    NodeFail,
    BootFail,
    Requeued,
    RequeueHold,
    SpecialExit,
    #[strum(default, transparent)]
    Unknown(String),
}

/// What a job's state means for its pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobPhase {
    Waiting,
    Running,
    Suspended,
    Over(StopReason),
    /// A passing state, or one from a later Slurm. It neither starts nor stops a pod.
    Other,
}

impl Job {
    /// Reads the answer of `list_jobs`, lowest id first, and keeps the jobs of ours.
    ///
    /// Any job's name can hold a newline and a forged row. The first line is a nonce that only true rows carry.
    pub fn parse_list(answer: &str) -> Vec<Self> {
        let mut lines = answer.lines();
        let nonce = lines.next().unwrap_or_default();
        let mut jobs: Vec<_> = lines.filter_map(|row| Self::parse_row(row, nonce)).collect();
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    fn parse_row(row: &str, nonce: &str) -> Option<Self> {
        let mut fields = row.splitn(8, '|').map(str::trim);
        let mut next = || fields.next();
        let id = next()?.strip_suffix(nonce)?.parse().ok()?;
        let [state, user, start, end, preempted, nodes, rest] = [(); 7].map(|()| next());
        // A name that someone else gave may hold a `|`.
        let (names, reason) = rest?.strip_suffix('|').unwrap_or(rest?).rsplit_once('|')?;
        // The priority, `RESTARTS;LIMIT;PARTITION`, the script's path, then the job's name.
        let name = names.split('/').find_map(JobName::parse)?;
        let mut terms = names.split('/').nth(1).unwrap_or_default().splitn(3, ';');
        let [restarts, limit, partition] = [(); 3].map(|()| terms.next());
        Some(Self {
            id,
            state: state?.into(),
            user: user?.to_owned(),
            start: start?.parse().ok(),
            end: end?.parse().ok(),
            preempted: preempted?.parse::<Epoch>().is_ok(),
            is_held: names.starts_with("0/"),
            restarts: restarts.and_then(|count| count.parse().ok()).unwrap_or(0),
            limit: limit.and_then(|limit| match limit {
                "UNLIMITED" => Some("unlimited".to_owned()),
                _ => duration::parse(limit).map(duration::display),
            }),
            partition: partition.map(str::to_owned),
            nodes: nodes?.to_owned(),
            renamed: names.rsplit('/').next().and_then(JobName::parse).as_ref() != Some(&name),
            name,
            reason: Some(reason.trim())
                .filter(|reason| *reason != "None")
                .map(str::to_owned),
        })
    }

    pub fn phase(&self) -> JobPhase {
        use JobState::*;
        let ending = match self.state {
            Pending | Configuring | Requeued | RequeueHold | SpecialExit => return JobPhase::Waiting,
            Running => return JobPhase::Running,
            Suspended => return JobPhase::Suspended,
            Preempted => StopReason::Preempted,
            Completing if self.preempted => StopReason::Preempted,
            Completing if self.reason.as_deref() == Some("TimeLimit") => StopReason::TimeLimit,
            Timeout | Deadline => StopReason::TimeLimit,
            Cancelled => StopReason::Cancelled,
            NodeFail | BootFail => StopReason::NodeFailure,
            Completing | Completed | Failed | OutOfMemory | StageOut | Revoked => StopReason::Ended,
            Unknown(_) => return JobPhase::Other,
        };
        JobPhase::Over(ending)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase(), JobPhase::Over(_))
    }

    /// It is over, and Slurm waits for its processes before it gives the devices away.
    pub fn is_completing(&self) -> bool {
        self.state == JobState::Completing
    }

    /// Slurm has given it its nodes, and they are not ready for its steps yet.
    pub fn is_in_prolog(&self) -> bool {
        self.reason.as_deref() == Some("Prolog")
    }

    /// Slurm keeps it waiting for what it asks of its partition, and no other job's end will change that.
    pub fn is_stuck(&self) -> bool {
        const UNFIT: [&str; 9] = [
            "PartitionConfig",
            "PartitionNodeLimit",
            "PartitionTimeLimit",
            "PartitionInactive",
            "MaxMemPerLimit",
            "AccountNotAllowed",
            "QOSNotAllowed",
            "InvalidAccount",
            "InvalidQOS",
        ];
        let reason = self.reason.as_deref().unwrap_or_default();
        let is_limit = ["QOSMax", "AssocMax"].iter().any(|whose| reason.starts_with(whose));
        let is_too_large = is_limit && ["PerJob", "PerNode"].iter().any(|scope| reason.contains(scope));
        // Slurm can have a sentence in place of `QOSNotAllowed`.
        let is_barred = reason.contains("not permitted");
        self.state == JobState::Pending
            && (UNFIT.contains(&reason) || reason.starts_with("QOSMin") || is_too_large || is_barred)
    }

    /// What went wrong, if it was the job itself that failed.
    pub fn failure(&self) -> Option<String> {
        use JobState::{Completing, Failed, OutOfMemory};
        let Self { id, nodes, state, .. } = self;
        match (state, self.reason.as_deref()) {
            (Failed | Completing, Some("NonZeroExitCode")) => Some(format!(
                "Slurm job {id} failed (NonZeroExitCode): its batch script needs sh, coreutils and a writable /tmp on {}",
                if nodes.is_empty() { "its nodes" } else { nodes }
            )),
            (Failed | OutOfMemory, reason) | (Completing, reason @ Some("JobLaunchFailure" | "RaisedSignal")) => {
                Some(format!("Slurm job {id} failed ({})", reason.unwrap_or(state.as_ref())))
            }
            _ => None,
        }
    }

    /// Who has suspended it, if it is. Slurm's scheduler leaves a job its priority, and an administrator does not.
    pub fn suspension(&self) -> Option<String> {
        let cause = match self.is_held {
            true => "by an administrator, until `scontrol resume`",
            false => "to make way for another job, by preemption or gang scheduling",
        };
        (self.state == JobState::Suspended).then(|| format!("{} {cause}", StopReason::Suspended.describe(self.id)))
    }

    /// Why the job's pod must stop, if it must. The shim and the webhook both go by this.
    pub fn ending(&self, granted: bool, stop_on_suspend: bool) -> Option<StopReason> {
        match self.phase() {
            // A job completes on its way back to the queue too. Its next state tells.
            JobPhase::Over(_) if !granted && self.is_completing() && self.restarts > 0 => None,
            JobPhase::Over(ending) => Some(ending),
            // Under gang scheduling a job can start suspended, and has only to wait.
            JobPhase::Suspended if granted && stop_on_suspend => Some(StopReason::Suspended),
            JobPhase::Waiting if granted && self.state != JobState::Configuring => Some(StopReason::Requeued),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(state: &str, preempt_time: &str, reason: &str) -> Job {
        let list = format!("xyz\n42xyz|{state}|k8s|100|N/A|{preempt_time}|node1|a.k8s-i.uid|{reason}|");
        Job::parse_list(&list).remove(0)
    }

    #[test]
    fn chatter_foreign_jobs_and_forged_rows_are_skipped() {
        let list = "xyz\nsqueue: warning: 17 things\n\
            9xyz|RUNNING|k8s|1|2|N/A|node1|b.k8s-i.uid|None|\n\
            8xyz|RUNNING|k8s|1|2|N/A|node1|my job\n\
            7|RUNNING|k8s|1|2|N/A|node1|forged.k8s-i.uid|None|\n\
            3xyz|PENDING|k8s|N/A|N/A|N/A||a.k8s-i.uid|ReqNodeNotAvail, Unavailable:n1|";
        let jobs = Job::parse_list(list);
        assert_eq!(jobs.iter().map(|job| job.id).collect::<Vec<_>>(), [3, 9]);
        assert_eq!(jobs[0].reason.as_deref(), Some("ReqNodeNotAvail, Unavailable:n1"));
        assert_eq!((jobs[1].reason.as_deref(), jobs[1].end), (None, Some(2)));
    }

    #[test]
    fn a_row_tells_the_restarts_the_limit_and_the_partition_unless_an_older_script_printed_it() {
        let read = |terms: &str| {
            let list = format!("x\n7x|PENDING|k8s|1|2|N/A||9/{terms}/tmp/a/a.k8s-i.uid/a.k8s-i.uid|None|");
            let job = Job::parse_list(&list).remove(0);
            (
                job.restarts,
                job.limit.unwrap_or_default(),
                job.partition.unwrap_or_default(),
            )
        };
        assert_eq!(read("2;1-00:30:00;main,long/"), (2, "1d30m".into(), "main,long".into()));
        assert_eq!(read("0;UNLIMITED;main/").1, "unlimited");
        assert_eq!(read(""), Default::default());
    }

    #[test]
    fn an_administrators_suspension_is_told_from_a_preemption_whatever_came_before() {
        let cause = |priority| {
            let list = format!("x\n7x|SUSPENDED|k8s|1|2|99|node1|{priority}//tmp/a/a.k8s-i.uid/a.k8s-i.uid|None|");
            Job::parse_list(&list)[0].suspension().unwrap()
        };
        assert!(cause(0).contains("administrator") && cause(10).contains("preemption"));
    }

    #[test]
    fn a_completing_job_says_how_it_ended_where_slurm_does() {
        assert_eq!(
            job("COMPLETING", "99", "None").phase(),
            JobPhase::Over(StopReason::Preempted)
        );
        assert_eq!(
            job("COMPLETING", "N/A", "TimeLimit").phase(),
            JobPhase::Over(StopReason::TimeLimit)
        );
        assert_eq!(
            job("COMPLETED", "N/A", "None").phase(),
            JobPhase::Over(StopReason::Ended)
        );
        assert_eq!(
            job("TIMEOUT", "N/A", "None").phase(),
            JobPhase::Over(StopReason::TimeLimit)
        );
    }

    #[test]
    fn a_job_is_stuck_only_if_no_other_jobs_end_can_help_it() {
        let is_stuck = |reason| job("PENDING", "N/A", reason).is_stuck();
        let barred = "Job's QOS not permitted to use this partition (main allows a not b)";
        assert!(
            ["QOSMinGRES", "QOSMaxCpuPerJobLimit", "PartitionTimeLimit", barred]
                .into_iter()
                .all(is_stuck)
        );
        assert!(
            !["Resources", "QOSMaxGRESPerUser", "AssocGrpGRES", "JobHeldAdmin"]
                .into_iter()
                .any(is_stuck)
        );
    }

    #[test]
    fn a_renamed_job_is_known_by_its_script() {
        let read = |names: &str| {
            let jobs = Job::parse_list(&format!("x\n1x|RUNNING|k8s|1|2|N/A|n|{names}|None|"));
            jobs.first().map(|job| (job.name.owner.clone(), job.renamed))
        };
        assert_eq!(read("/tmp/t/a.k8s-i.uid/a.k8s-i.uid"), Some(("uid".into(), false)));
        assert_eq!(read("(null)/a.k8s-i.uid"), Some(("uid".into(), false)));
        for name in ["mine", "a|b/c", "b.k8s-i.other"] {
            assert_eq!(read(&format!("/tmp/t/a.k8s-i.uid/{name}")), Some(("uid".into(), true)));
        }
        assert_eq!(read("/home/k8s/run.sh/mine"), None);
    }

    #[test]
    fn a_job_that_failed_says_how_and_one_that_starts_suspended_only_waits() {
        let failure = |state, reason| job(state, "N/A", reason).failure();
        assert!(
            failure("FAILED", "NonZeroExitCode")
                .unwrap()
                .ends_with("a writable /tmp on node1")
        );
        assert_eq!(
            failure("FAILED", "JobLaunchFailure").unwrap(),
            "Slurm job 42 failed (JobLaunchFailure)"
        );
        assert_eq!(
            [failure("CANCELLED", "None"), failure("COMPLETING", "None")],
            [None, None]
        );
        assert_eq!(job("SUSPENDED", "N/A", "None").ending(false, true), None);
    }

    #[test]
    fn an_unknown_state_keeps_its_word_and_stops_no_pod() {
        for word in ["LEVITATING", "OUT_OF_MEMORY"] {
            assert_eq!(job(word, "N/A", "None").state.to_string(), word);
        }
        assert_eq!(job("LEVITATING", "N/A", "None").ending(true, true), None);
        assert_eq!(job("SUSPENDED", "N/A", "None").ending(true, false), None);
        assert_eq!(
            job("SUSPENDED", "N/A", "None").ending(true, true),
            Some(StopReason::Suspended)
        );
    }

    proptest::proptest! {
        #[test]
        fn no_label_changes_whose_job_it_is(label in "(?s).*|.*\\.k8s-other\\.[a-z|\n]*") {
            let name = JobName::new(&label, "ours", "uid");
            let jobs = Job::parse_list(&format!("x\n1x|RUNNING|k8s|1|2|N/A|n|{name}|None|"));
            assert_eq!(jobs.len(), 1);
            assert_eq!(jobs[0].name, name);
        }
    }
}
