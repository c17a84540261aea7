//! A job's keeper, and the files by which it and the agent talk.
//!
//! The job's owner can write in that directory. So every file is reached from the open directory by one name, no link
//! is followed, and no file that exists is opened.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use common::api::Outcome;
use common::api::agent::GrantedJob;
use common::slurm::keeper::{BEAT_FILE, DIRECTORY, ENDING_FILE, OUTCOME_FILE, POD_FILE, SIGNAL_FILE, recorded_signals};
use procfs::process::Process;
use procfs::{ProcError, ProcessCGroup};
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::steps::Steps;

/// A keeper has a dozen, and a few more for each pod.
const MOST_FILES: usize = 2048;
/// Followed by a signal and a pod, and as old as that signal. The signal's own record stays, for the job's other pods on the node.
const PASSED_FILE: &str = "passed.";
/// Two records of a signal this close count as one, whether or not we happen to look between them.
const SAME_SIGNAL: Duration = Duration::from_millis(100);

pub struct Keeper {
    /// It stays this process, whoever gets its number later.
    process: Process,
    prefix: String,
    user_id: u32,
    /// Absent in the keeper's first moments.
    directory: Option<File>,
    path: PathBuf,
}

/// What a keeper has recorded, each with its age.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Records {
    pub ending: Option<Duration>,
    pub signals: Vec<(&'static str, Duration)>,
}

impl Keeper {
    pub fn find(steps: &Steps, job: &GrantedJob) -> Option<Self> {
        let steps = steps.of(job.id).filter(|step| step.is_batch != job.has_several_nodes);
        let owned = steps
            .flat_map(|step| step.processes())
            .filter(|task| task.status().is_ok_and(|status| status.ruid == job.user_id));
        let mut keepers = owned.map(|process| Self::of(process, job));
        keepers.find(|keeper| keeper.directory.is_some() || !job.has_several_nodes)
    }

    fn of(process: Process, job: &GrantedJob) -> Self {
        let mut keeper = Self {
            process,
            prefix: format!("{DIRECTORY}{}.", job.id),
            user_id: job.user_id,
            directory: None,
            path: PathBuf::new(),
        };
        keeper.follow_directory();
        keeper
    }

    pub fn has_directory(&self) -> bool {
        self.directory.is_some()
    }

    pub fn cgroups(&self) -> Option<Vec<ProcessCGroup>> {
        self.process.cgroups().ok().map(|cgroups| cgroups.0)
    }

    /// Nothing once the keeper has exited.
    pub fn look(&mut self, pod_uid: &str) -> Option<Records> {
        if self.follow_directory().is_none() && self.has_exited() {
            return None;
        }
        Some(self.records(pod_uid).unwrap_or_default())
    }

    fn has_exited(&self) -> bool {
        match self.process.stat() {
            Ok(stat) => matches!(stat.state, 'Z' | 'X'),
            Err(error) => matches!(error, ProcError::NotFound(_)),
        }
    }

    /// It is the keeper's working directory, which also leads into a job's private /tmp. A cleaner of /tmp makes the
    /// keeper move to a new one.
    fn follow_directory(&mut self) -> Option<()> {
        // The name first: opening another task's directory could hang on its file system.
        let path = self.process.cwd().ok()?;
        if path != self.path && path.file_name()?.to_str()?.starts_with(&self.prefix) {
            let directory = self.process.open_relative("cwd").ok()?;
            self.directory = (directory.metadata().ok()?.uid() == self.user_id).then_some(directory);
            self.path = path;
        }
        Some(())
    }

    fn records(&self, pod_uid: &str) -> Option<Records> {
        let (directory, mut records) = (self.directory.as_ref()?, Records::default());
        let written = |name: &str| written_at(directory, name);
        let age = |written: Duration| UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(written);
        records.ending = written(ENDING_FILE).map(age);
        for entry in Dir::read_from(directory).ok()?.take(MOST_FILES).flatten() {
            let name = entry.file_name().to_str().unwrap_or_default();
            if let Some(signal) = recorded_signals().find(|signal| name.strip_prefix(SIGNAL_FILE) == Some(signal)) {
                let passed = written(&format!("{PASSED_FILE}{signal}.{pod_uid}"));
                let is_new = |at: &Duration| passed.is_none_or(|passed| passed.abs_diff(*at) > SAME_SIGNAL);
                records
                    .signals
                    .extend(written(name).filter(is_new).map(|at| (signal, age(at))));
            }
        }
        Some(records)
    }

    /// Whether it has noted the signal as passed on to this pod, so that it is passed on once.
    pub fn take_signal(&self, name: &str, pod_uid: &str) -> bool {
        let note = format!("{PASSED_FILE}{name}.{pod_uid}");
        let noted = self.directory.as_ref().and_then(|directory| {
            let at = UNIX_EPOCH.checked_add(written_at(directory, &format!("{SIGNAL_FILE}{name}"))?)?;
            _ = rustix::fs::unlinkat(directory, &note, AtFlags::empty());
            self.create(&note)?.set_modified(at).ok()
        });
        noted.is_some()
    }

    pub fn beat(&self, pod_uid: &str) {
        self.create(&format!("{POD_FILE}{pod_uid}"));
        self.create(BEAT_FILE);
    }

    /// Only a pod's first outcome counts. A wrong process, if the keeper has just gone, takes no harm from SIGCONT.
    pub fn record(&self, pod_uid: &str, outcome: Outcome) -> Option<()> {
        let mut file = self.create(&format!("{OUTCOME_FILE}{pod_uid}"))?;
        file.write_all(format!("{outcome}\n").as_bytes()).ok()?;
        kill_process(Pid::from_raw(self.process.pid)?, Signal::CONT).ok()
    }

    /// It fails if the file is there already, or the directory is not. The next heartbeat tries again.
    fn create(&self, name: &str) -> Option<File> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(self.directory.as_ref()?, name, flags, Mode::RUSR | Mode::WUSR).ok()?;
        // A tether must be able to write it later.
        std::os::unix::fs::fchown(&file, Some(self.user_id), None).ok()?;
        Some(file.into())
    }

    /// While the directory is locked the keeper stays, even where it cannot see the pod's processes.
    pub fn hold(&self, is_held: bool) {
        if let Some(directory) = &self.directory {
            // The keeper takes the lock itself to test it. The next look tries again.
            _ = if is_held {
                directory.try_lock_shared().is_ok()
            } else {
                directory.unlock().is_ok()
            };
        }
    }
}

fn written_at(directory: &File, name: &str) -> Option<Duration> {
    let stat = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some(Duration::new(
        stat.st_mtime.try_into().ok()?,
        stat.st_mtime_nsec.try_into().ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::Path;
    use std::process::{Child, Command, Stdio};

    use super::*;
    use crate::steps::Step;

    fn job() -> GrantedJob {
        GrantedJob {
            id: 7,
            user_id: rustix::process::getuid().as_raw(),
            ..GrantedJob::default()
        }
    }

    /// A task of job 7's batch step, which ends with its input.
    fn task_in(directory: &Path) -> (Child, Steps) {
        let child = Command::new("cat")
            .stdin(Stdio::piped())
            .current_dir(directory)
            .spawn()
            .unwrap();
        let step = Step {
            job: 7,
            is_batch: true,
            age: Duration::ZERO,
            tasks: vec![child.id().cast_signed()],
        };
        let steps = Steps {
            steps: vec![step],
            ..Steps::default()
        };
        (child, steps)
    }

    #[test]
    fn only_the_granted_job_and_user_have_the_keeper() {
        let directory = tempfile::Builder::new()
            .prefix("k8s-slurm-injector.8.")
            .tempdir()
            .unwrap();
        let (mut child, steps) = task_in(directory.path());
        assert!(Keeper::find(&steps, &GrantedJob { id: 8, ..job() }).is_none());
        assert!(Keeper::find(&steps, &GrantedJob { user_id: 4242, ..job() }).is_none());
        let mut keeper = Keeper::find(&steps, &job()).unwrap();
        keeper.beat("uid");
        assert_eq!(
            directory.path().read_dir().unwrap().count(),
            0,
            "it wrote in another job's directory"
        );
        child.wait().unwrap();
        assert_eq!(keeper.look("uid"), None);
    }

    #[test]
    fn links_in_the_keepers_directory_lead_nowhere() {
        let directory = tempfile::Builder::new()
            .prefix("k8s-slurm-injector.7.")
            .tempdir()
            .unwrap();
        let (absent, present) = (directory.path().join("absent"), directory.path().join("present"));
        std::fs::write(&present, "text").unwrap();
        for (target, name) in [(&absent, "beat"), (&present, "pod.uid"), (&present, "signal.USR1")] {
            symlink(target, directory.path().join(name)).unwrap();
        }
        let (mut child, steps) = task_in(directory.path());
        let mut keeper = Keeper::find(&steps, &job()).unwrap();
        keeper.beat("uid");
        keeper.beat("other");
        assert!(directory.path().join("pod.other").exists());
        assert_eq!(keeper.look("uid").unwrap().signals[0].0, "USR1");
        assert!(keeper.take_signal("USR1", "uid"));
        assert_eq!(
            ["uid", "other"].map(|pod| keeper.look(pod).unwrap().signals.len()),
            [0, 1]
        );
        assert!(!absent.exists() && std::fs::read_to_string(present).unwrap() == "text");
        child.wait().unwrap();
    }

    #[test]
    fn a_signal_that_is_recorded_twice_at_once_is_passed_on_once() {
        let directory = tempfile::Builder::new()
            .prefix(&format!("{DIRECTORY}7."))
            .tempdir()
            .unwrap();
        let record = File::create(directory.path().join("signal.USR1")).unwrap();
        let (mut child, steps) = task_in(directory.path());
        let mut keeper = Keeper::find(&steps, &job()).unwrap();
        for (milliseconds, is_new) in [(1000, true), (1060, false), (1200, true)] {
            let at = std::time::UNIX_EPOCH + Duration::from_millis(milliseconds);
            record.set_modified(at).unwrap();
            assert_eq!(keeper.look("uid").unwrap().signals.len(), usize::from(is_new));
            assert!(!is_new || keeper.take_signal("USR1", "uid"));
        }
        child.wait().unwrap();
    }
}
