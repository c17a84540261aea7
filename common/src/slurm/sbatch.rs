//! Builds the `sbatch` line of a request, and tells a refusal from a passing failure.

use super::reply::{Answer, Answers};
use super::{JobName, keeper};
use crate::api::request::{GpuOption, Request};
use crate::units::{Gres, hostlist};

/// The nodes that the job may have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Nodes {
    Exactly(String),
    /// Any but these. Slurm reads a list of wanted nodes as "all of them".
    AnyBut(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Submission {
    pub name: JobName,
    /// The UIDs of the pods that the keeper looks for.
    pub pods: Vec<String>,
    /// `namespace/pod`, for the administrator.
    pub comment: String,
    pub request: Request,
    pub nodes: Nodes,
}

impl Submission {
    /// Each option is one word with its value, so no value can be read as another option.
    pub fn arguments(&self) -> Vec<String> {
        let request = &self.request;
        // To Slurm a memory of 0 is the whole node, and a time of 0 is no limit.
        let memory = request.memory_mib.filter(|mib| *mib > 0);
        let time = request.minutes.filter(|minutes| *minutes > 0);
        let mut arguments = vec![
            format!("--job-name={}", self.name),
            format!("--comment={}", self.comment),
            format!("--nodes={}", request.nodes()),
            format!("--ntasks-per-node={}", request.tasks),
            format!("--cpus-per-task={}", request.cpus_per_task),
        ];
        arguments.extend(memory.map(|mib| format!("--mem={mib}M")));
        arguments.extend(time.map(|minutes| format!("--time={minutes}")));
        arguments.extend(device_arguments(request));
        arguments.extend(request.partition.iter().map(|names| format!("--partition={names}")));
        arguments.extend(request.exclusive.then(|| "--exclusive".to_owned()));
        for (option, value) in &request.options {
            arguments.push(format!("--{}={value}", option.name()));
        }
        if let Some(signal) = request.signal {
            arguments.push(format!("--signal={}", keeper::signal_option(signal, request.nodes())));
        }
        arguments.extend(match &self.nodes {
            Nodes::Exactly(node) => Some(format!("--nodelist={node}")),
            Nodes::AnyBut(nodes) => (!nodes.is_empty()).then(|| format!("--exclude={}", hostlist::compress(nodes))),
        });
        // A retry after a time-out can make a second job of the same name. As a singleton it never starts.
        let fixed = [
            "--dependency=singleton",
            // For a launch that fails. The keeper turns it off once it runs.
            "--requeue",
            "--chdir=/tmp",
            "--output=/dev/null",
            "--export=ALL",
        ];
        arguments.extend(fixed.map(str::to_owned));
        arguments
    }
}

/// The options that ask for a request's GPUs and other generic resources.
pub fn device_arguments(request: &Request) -> Vec<String> {
    let own_option = match request.gpu_option {
        GpuOption::Gres => None,
        GpuOption::Gpus if request.nodes() == 1 => Some("gpus"),
        // `--gpus` counts for the whole job, and Slurm would spread them unevenly. To a submit filter, the other way
        // to count for each node looks like `--gres`.
        GpuOption::Gpus if request.tasks == 1 => Some("gpus-per-task"),
        GpuOption::Gpus | GpuOption::GpusPerNode => Some("gpus-per-node"),
    };
    let (mut arguments, mut others) = (Vec::new(), Vec::new());
    for gres in request.all_gres() {
        match (own_option.filter(|_| gres.name == Gres::GPU), &gres.kind) {
            (Some(option), Some(kind)) => arguments.push(format!("--{option}={kind}:{}", gres.count)),
            (Some(option), None) => arguments.push(format!("--{option}={}", gres.count)),
            (None, _) => others.push(gres.to_string()),
        }
    }
    arguments.extend((!others.is_empty()).then(|| format!("--gres={}", others.join(","))));
    arguments
}

/// Slurm's word for the limit, if a failure of `sbatch` says that it takes no more such jobs for now.
pub fn limit(failure: &str) -> Option<&str> {
    let mut words = failure.split(|c: char| !c.is_ascii_alphanumeric());
    let text = failure.to_ascii_lowercase();
    words.find(|word| word.contains("SubmitJob")).or_else(|| {
        ["try again", "temporarily"]
            .iter()
            .any(|words| text.contains(words))
            .then_some(failure)
    })
}

/// What became of one job of a [`submit_in_order`](super::script::Script::submit_in_order).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SubmitOutcome {
    Submitted,
    AlreadyQueued,
    QueueUnreadable(String),
    /// A job before it failed or was refused.
    NotTried,
    /// A later try may work.
    Failed(String),
    /// No later try will.
    Refused(String),
}

impl SubmitOutcome {
    pub fn read(answers: &Answers, name: &JobName) -> Self {
        let find = |word| answers.find(&format!("{word} {name}"));
        match (find("sbatch"), find("unreadable").map(Answer::result)) {
            (Some(answer), _) if let Some(words) = refusal(answer) => Self::Refused(words),
            (Some(answer), _) => answer.result().map_or_else(Self::Failed, |_| Self::Submitted),
            (_, Some(Err(why))) => Self::QueueUnreadable(why),
            _ if find("queued").is_some() => Self::AlreadyQueued,
            _ if find("untried").is_some() => Self::NotTried,
            _ => Self::Failed("the login host did not tell what became of the job".into()),
        }
    }
}

/// Whether a command failed for want of an answer, and so says nothing of what it asked for.
pub fn is_outage(failure: &str) -> bool {
    const OUTAGE: &[&str] = &[
        "unable to contact",
        "unable to resolve",
        "unable to establish",
        "timed out",
        "temporarily",
        "try again",
        "rate limit",
        "zero bytes",
        "connection",
        "standby",
        "authentication",
        "i/o error",
        "unexpected message",
        "message send failure",
        "message receive failure",
        "communication",
        "message length",
        "header lengths",
        "invalid user id",
        "failed: no error",
    ];
    let text = failure.to_ascii_lowercase();
    OUTAGE.iter().any(|words| text.contains(words))
}

/// Slurm's words, if it will refuse this request however often we ask.
pub fn refusal(answer: &Answer) -> Option<String> {
    const FOR_NOW: [&str; 4] = [
        "submitjob",
        "partition not available",
        "node not available",
        "submissions disabled",
    ];
    let text = answer.text.to_ascii_lowercase();
    // A `cli_filter` judges before sbatch calls anyone, so none of its words tell of an outage.
    if text.contains("cli_filter plugin terminated with error") {
        return answer.result().err().filter(|words| limit(words).is_none());
    }
    // sbatch stops at an option that it cannot take, so an "invalid" on an earlier line is only a warning.
    let judged = text.contains("submission failed")
        || text.contains("allocation failure")
        || text.lines().last().is_some_and(|line| line.contains("invalid"));
    answer
        .result()
        .err()
        .filter(|_| judged && !is_outage(&text) && !FOR_NOW.iter().any(|words| text.contains(words)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(code: i32, text: &str) -> bool {
        refusal(&Answer {
            tag: "sbatch".into(),
            code,
            text: text.into(),
        })
        .is_some()
    }

    #[test]
    fn only_a_judgement_of_the_request_is_final() {
        let failed = |why: &str| refused(1, &format!("sbatch: error: Batch job submission failed: {why}"));
        assert!(failed("Invalid account or account/partition combination specified"));
        assert!(failed("Requested node configuration is not available"));
        assert!(!failed("Socket timed out on send/recv operation"));
        assert!(!failed("Unable to contact slurm controller (connect failure)"));
        assert!(!failed(
            "Job violates accounting/QOS policy\nsbatch: error: QOSMaxSubmitJobPerUserLimit"
        ));
        assert!(
            ["No error", "Message receive failure", "Invalid user id"]
                .iter()
                .all(|why| !failed(why))
        );
        assert!(refused(
            1,
            "sbatch: warning: old option\nsbatch: error: Invalid --mem specification"
        ));
        assert!(!refused(
            1,
            "sbatch: warning: invalid hint ignored\nsbatch: fatal: cannot read slurm.conf"
        ));
        assert!(!refused(127, "sh: sbatch: not found"));
        assert!(!refused(0, "sbatch: warning: invalid hint ignored\n42;alpha"));
    }

    #[test]
    fn a_cli_filters_no_is_final_unless_it_says_to_try_again() {
        let filtered = |words: &str| {
            let end = "sbatch: error: cli_filter plugin terminated with error";
            refused(1, &format!("sbatch: error: lua: {words}\n{end}"))
        };
        assert!(filtered("name a project") && filtered("the communication group has no GPU hours"));
        assert!(!filtered("the allocation database is busy, try again"));
        assert!(!refused(1, "sbatch: fatal: failed to initialize cli_filter plugin"));
    }

    #[test]
    fn a_limit_is_told_by_slurms_word() {
        let over = "sbatch: error: AssocMaxSubmitJobLimit; sbatch: error: Batch job submission failed: Job violates";
        assert_eq!(limit(over), Some("AssocMaxSubmitJobLimit"));
        assert_eq!(limit("busy, Try again later"), Some("busy, Try again later"));
        assert_eq!(limit("Required partition not available"), None);
    }

    #[test]
    fn no_memory_is_never_the_whole_node() {
        for (memory_mib, expected) in [
            (None, None),
            (Some(0), None),
            (Some(512), Some("--mem=512M".to_owned())),
        ] {
            let submission = Submission {
                name: JobName::new("a", "i", "uid"),
                pods: vec![],
                comment: String::new(),
                request: Request {
                    memory_mib,
                    ..Request::default()
                },
                nodes: Nodes::AnyBut(vec![]),
            };
            assert_eq!(
                submission
                    .arguments()
                    .into_iter()
                    .find(|word| word.starts_with("--mem")),
                expected
            );
        }
    }

    #[test]
    fn gpus_go_by_the_sites_option_and_every_node_of_a_gang_gets_its_own() {
        let asked = |option: &str, nodes: u32, tasks: u32| {
            let gres = serde_json::json!({ "name": "gpu", "type": "a100", "count": 2 });
            let request = serde_json::json!({
                "gpuOption": option, "tasks": tasks, "gang": { "name": "g", "size": nodes },
                "gpus": { "gres": gres, "resource": "", "variable": "", "shares": {} },
                "gres": [{ "name": "nvme", "count": 1 }],
            });
            device_arguments(&serde_json::from_value(request).unwrap()).join(" ")
        };
        assert_eq!(asked("gres", 1, 1), "--gres=gpu:a100:2,nvme:1");
        assert_eq!(asked("gpus", 1, 3), "--gpus=a100:2 --gres=nvme:1");
        assert_eq!(asked("gpus", 2, 1), "--gpus-per-task=a100:2 --gres=nvme:1");
        for per_node in [asked("gpus", 2, 3), asked("gpus-per-node", 1, 1)] {
            assert_eq!(per_node, "--gpus-per-node=a100:2 --gres=nvme:1");
        }
    }
}
