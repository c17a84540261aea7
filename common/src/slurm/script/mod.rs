//! Builds the shell that runs on the Slurm side from the files in `../scripts/`. Values enter only through `quote`.

use std::borrow::Cow;

use base64::Engine;

use super::keeper::recorded_signals;
use super::sbatch::Submission;
use super::{JobName, Terms, history};
use crate::Epoch;
use crate::units::hostlist;

const PRELUDE: &str = include_str!("../scripts/prelude.sh");
const LINES: &str = include_str!("../scripts/lines.sh");
const QUEUE: &str = include_str!("../scripts/queue.sh");
const PROCESSES: &str = include_str!("../scripts/processes.sh");
const ACCOUNTING: &str = include_str!("../scripts/accounting.sh");
const KEEPER: &str = concat!(
    include_str!("../scripts/keeper/keep.sh"),
    include_str!("../scripts/keeper/gang_node.sh"),
    include_str!("../scripts/keeper/gang_batch.sh"),
    include_str!("../scripts/keeper/main.sh"),
);
const TETHER: &str = include_str!("../scripts/tether.sh");
const SESSION: &str = include_str!("../scripts/session.sh");
const INSPECT: &str = include_str!("../scripts/inspect.sh");
const GRES: &str = include_str!("../scripts/gres.sh");
const PROBE: &str = include_str!("../scripts/probe.sh");
const PROLOG: &str = include_str!("../scripts/prolog.sh");
const OWNERS: &str = include_str!("../scripts/owners.sh");
const ENROLL: &str = include_str!("../scripts/enroll.sh");

/// The command that reads a [`Script::for_stdin`]. It means the same to every login shell.
pub const READ_FROM_STDIN: &str = "/bin/sh -s";

/// A tether takes about ten tasks on the login host. Without as many again, the webhook could neither grant nor release.
const FREE_TASKS_TO_START: u32 = 24;

/// What every script must know of the site.
#[derive(Debug, Clone)]
pub struct Site {
    /// Where Slurm's commands are, if not on the PATH.
    pub bin_dir: Option<String>,
    pub lease_seconds: u64,
    /// Off only to show that the soak's checker notices.
    pub linger: bool,
}

impl Site {
    pub fn heartbeat_seconds(&self) -> u64 {
        (self.lease_seconds / 10).clamp(1, 10)
    }

    /// How long the keeper sleeps while heartbeats come. A lease can last up to two of these longer.
    fn sleep_seconds(&self) -> u64 {
        (self.lease_seconds / 30).clamp(1, 10)
    }
}

/// After this many seconds without a line, either end takes the link for dead.
pub fn silence_timeout_seconds(heartbeat_seconds: u64) -> u64 {
    heartbeat_seconds.saturating_mul(3).saturating_add(5)
}

/// A line that the session script obeys. An old shim runs the script of a new webhook, so none may go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum SessionCommand {
    Beat,
    Submit,
    Query,
    Attach,
    Release,
}

/// What one pod's shim may do.
#[derive(Debug)]
pub struct SessionTerms<'a> {
    pub name: &'a JobName,
    pub pod_uid: &'a str,
    /// Slurm's name for the pod's node.
    pub node: &'a str,
    /// The job to submit if there is none, and until when.
    pub submission: Option<(&'a Submission, Epoch)>,
    /// A gang's job is not one member's to cancel.
    pub may_cancel: bool,
}

#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Script(String);

impl Script {
    /// A script for the login host, with `ask` and `list_jobs` defined.
    pub fn new(site: &Site) -> Self {
        Self::default()
            .set("BIN_DIR", site.bin_dir.as_deref().unwrap_or_default())
            .include(PRELUDE)
            .include(QUEUE)
    }

    /// Runs a command; its output comes back as the [`Answer`](super::reply::Answer) with this tag.
    pub fn ask(self, tag: &str, command: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let words: Vec<_> = command.into_iter().map(|word| word.as_ref().to_owned()).collect();
        self.call(["ask", tag].into_iter().chain(words.iter().map(String::as_str)))
    }

    /// Lists a user's jobs, under the tag `jobs USER`.
    pub fn list_jobs(self, user: &str) -> Self {
        self.ask(&format!("jobs {user}"), ["list_jobs", user])
    }

    /// Submits the jobs that are not in the queue, up to the first that fails, and reports each one's
    /// [`SubmitOutcome`](super::sbatch::SubmitOutcome). They wait this many seconds for their first heartbeat.
    pub fn submit_in_order<'a>(
        self,
        site: &Site,
        seconds: u64,
        submissions: impl IntoIterator<Item = &'a Submission>,
    ) -> Self {
        let script = self
            .set("KEEPER", &keeper_with_first_lease(site, seconds))
            .call(["read_queue"]);
        submissions
            .into_iter()
            .fold(script, |script, submission| script.call(submit_line(submission)))
    }

    /// Asks the nodes of a host list what they show of the job's GPUs, under the tag `probe JOB`.
    pub fn probe(self, job: u32, nodes: &str) -> Self {
        let probe = Self::default().include(GRES).include(PROBE).0;
        let count = hostlist::expand(nodes).map_or(1, |nodes| nodes.len());
        self.ask(
            &format!("probe {job}"),
            ["probe", &job.to_string(), nodes, &count.to_string(), &probe],
        )
    }

    /// Runs an empty step on all nodes of each job, given with their number, under the tag `prolog JOB`. A job that
    /// times out is the last to be answered.
    pub fn await_prologs(self, jobs: impl IntoIterator<Item = (u32, u32)>) -> Self {
        jobs.into_iter().fold(self.include(PROLOG), |script, (job, nodes)| {
            script.call(["await_prolog", &job.to_string(), &nodes.to_string()])
        })
    }

    /// Asks for the login host's `gres.conf`, under the tag `gres`. It may be beside the controller's `slurm.conf`.
    pub fn read_gres_conf(self, slurm_conf: &str) -> Self {
        self.include(GRES).ask("gres", ["print_gres_conf", slurm_conf])
    }

    /// Makes sshd accept certificates signed by the key with this base64 body, under the tag `enroll`.
    pub fn enroll(self, key_body: &str) -> Self {
        self.include(ENROLL).ask("enroll", ["enroll", key_body])
    }

    /// Asks who holds what, under the tags `holders` and `devices`.
    pub fn list_holders(self) -> Self {
        self.include(INSPECT)
            .ask("holders", ["list_holders"])
            .ask("devices", ["list_devices"])
    }

    /// Asks for every `node` or `partition`, one a line, under that tag.
    pub fn show(self, what: &str) -> Self {
        self.ask(what, ["scontrol", "--all", "--oneliner", "--details", "show", what])
    }

    /// Asks where anyone's jobs wait for nodes, under the tag `rivals`. Each line is `PARTITIONS|REQUIRED NODES`.
    pub fn list_rivals(self) -> Self {
        self.include(INSPECT).ask("rivals", ["list_rivals"])
    }

    /// Asks which of these programs are not on the PATH, under the tag `missing`.
    pub fn list_missing(self, programs: &[&str]) -> Self {
        self.include(INSPECT)
            .ask("missing", ["list_missing"].iter().chain(programs))
    }

    /// Asks who a user is, under the tag `user`, and for [`Self::admin_level`].
    pub fn describe_user(self, user: &str) -> Self {
        self.include(OWNERS)
            .ask("user", ["describe_user", user])
            .admin_level(user)
    }

    /// Asks `slurmctld` what it knows of a user, under the tag `level`. That needs no `slurmdbd`.
    pub fn admin_level(self, user: &str) -> Self {
        let users = format!("users={user}");
        self.ask("level", ["scontrol", "show", "assoc_mgr", &users, "flags=users"])
    }

    /// Asks for a job's [`Terms`], under the tag `terms JOB`.
    pub fn list_terms(self, job: u32) -> Self {
        let id = job.to_string();
        let command = ["list_terms", &id].into_iter().chain(Terms::FIELDS.map(|it| it.0));
        self.include(OWNERS).ask(&format!("terms {job}"), command)
    }

    /// Asks `sacct` for these users' jobs of a namespace, under the tag `history`.
    pub fn list_history(self, namespace: &str, seconds: Epoch, users: &[String]) -> Self {
        let command = [
            "list_history".to_owned(),
            seconds.to_string(),
            format!(" --comment={namespace}/"),
            (history::MOST_ROWS + 1).to_string(),
            history::FIELDS.join(","),
        ];
        self.include(OWNERS).ask("history", command.iter().chain(users))
    }

    /// Puts these directories first, so that nothing in a user's own environment stands in for a program or a GPU.
    pub fn prefer_path(mut self, path: &str) -> Self {
        self.0
            .extend(["PATH=", &quote(path), ":$PATH\nunset CUDA_VISIBLE_DEVICES\n"]);
        self
    }

    /// Whether the keepers that it submits put their pods' usage in the job's comment.
    pub fn with_comments(self, is_stored: bool) -> Self {
        Self(
            Self::default()
                .set("STORES_COMMENTS", if is_stored { "yes" } else { "" })
                .0
                + &self.0,
        )
    }

    /// For a pod that has yet to start. It gets its tether only while the account has tasks to spare.
    pub fn first_session(site: &Site, terms: &SessionTerms<'_>) -> Self {
        Self::session_with_free_tasks(site, terms, FREE_TASKS_TO_START)
    }

    pub fn session(site: &Site, terms: &SessionTerms<'_>) -> Self {
        Self::session_with_free_tasks(site, terms, 0)
    }

    fn session_with_free_tasks(site: &Site, terms: &SessionTerms<'_>, free_tasks: u32) -> Self {
        let timeout = silence_timeout_seconds(site.heartbeat_seconds()).to_string();
        let (submit, keeper, until) = match terms.submission {
            Some((submission, until)) => (Self::default().call(submit_line(submission)).0, keeper(site), until),
            None => Default::default(),
        };
        Self::new(site)
            .set("NAME", &terms.name.to_string())
            .set("NODE", terms.node)
            .set("FREE_TASKS", &free_tasks.to_string())
            .set("SILENCE_TIMEOUT", &timeout)
            .set("MAY_CANCEL", if terms.may_cancel { "yes" } else { "" })
            .set("SUBMIT", &submit)
            .set("SUBMIT_UNTIL", &until.to_string())
            .set("KEEPER", &keeper)
            .set("TETHER", &tether(&timeout, terms.pod_uid))
            .include(LINES)
            .include(SESSION)
    }

    /// For [`READ_FROM_STDIN`]. The braces make sh read it all before any command can, and run none of a cut one.
    pub fn for_stdin(&self) -> String {
        format!("{{\n{}}} </dev/null\n", self.0)
    }

    /// As one command that leaves stdin free. No login shell, tcsh included, finds anything in it to expand.
    pub fn as_command(&self) -> String {
        let encoded = base64::engine::general_purpose::STANDARD.encode(&self.0);
        format!(r#"exec /bin/sh -c 'eval "$(printf %s "$1" | base64 -d)"' slurm-hold {encoded}"#)
    }

    fn set(mut self, variable: &str, value: &str) -> Self {
        self.0.extend([variable, "=", &quote(value), "\n"]);
        self
    }

    fn call(mut self, words: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for word in words {
            self.0.extend([&quote(word.as_ref()), " "]);
        }
        self.0.push('\n');
        self
    }

    /// Comments and indentation stay behind: the session script must fit in a certificate.
    fn include(mut self, file: &str) -> Self {
        let code = file
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        self.0.extend(code.flat_map(|line| [line, "\n"]));
        self
    }
}

fn keeper(site: &Site) -> String {
    keeper_with_first_lease(site, site.lease_seconds)
}

fn keeper_with_first_lease(site: &Site, seconds: u64) -> String {
    Script::default()
        .set("LEASE", &site.lease_seconds.to_string())
        .set("FIRST_LEASE", &seconds.to_string())
        .set("SLEEP", &site.sleep_seconds().to_string())
        .set("LINGER", if site.linger { "yes" } else { "" })
        .set("SIGNALS", &Vec::from_iter(recorded_signals()).join(" "))
        .include(PROCESSES)
        .include(ACCOUNTING)
        .include(KEEPER)
        .0
}

fn tether(timeout: &str, pod_uid: &str) -> String {
    Script::default()
        .set("SILENCE_TIMEOUT", timeout)
        .set("PODS", pod_uid)
        .include(LINES)
        .include(PROCESSES)
        .include(TETHER)
        .0
}

fn submit_line(submission: &Submission) -> Vec<String> {
    let (name, pods) = (submission.name.to_string(), submission.pods.join(" "));
    [vec!["submit".to_owned(), name, pods], submission.arguments()].concat()
}

/// The one character that shlex cannot quote, NUL, cannot be in an argument either.
fn quote(text: &str) -> Cow<'_, str> {
    shlex::try_quote(text).unwrap_or_else(|_| quote(&text.replace('\0', " ")).into_owned().into())
}

#[cfg(test)]
mod tests;
