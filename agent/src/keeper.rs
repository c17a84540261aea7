//! A job's keeper, and the files by which it and the agent talk.
//!
//! The job's owner can write in that directory. So every file is reached from the open directory by one name, no link
//! is followed, and no file that exists is opened.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use common::api::Outcome;
use common::api::agent::GrantedJob;
use common::slurm::keeper::{BEAT_FILE, DIRECTORY, ENDING_FILE, OUTCOME_FILE, POD_FILE, SIGNAL_FILE, recorded_signals};
use procfs::process::Process;
use procfs::{ProcError, ProcessCGroup};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::cgroup::{Cgroup, Hierarchy};
use crate::process::{Patient, Status};
use crate::records::Mark;
use crate::steps::Steps;

/// Followed by a signal and a pod, and as old as that signal. The signal's own record stays, for the job's other pods on the node.
const PASSED_FILE: &str = "passed.";
/// A call to these can hang, and the job's owner may have mounted one: NFS, FUSE, Lustre, GPFS, Ceph, BeeGFS and SMB.
const REMOTE_FILE_SYSTEMS: [i128; 7] = [
    0x6969,
    0x6573_5546,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0xfe53_4d42,
];

pub struct Keeper {
    /// It stays this process, whoever gets its number later.
    process: Process,
    prefix: String,
    user_id: u32,
    pub cgroups: Vec<ProcessCGroup>,
    freezer: Option<Cgroup>,
    directory: File,
    path: PathBuf,
    is_locked: bool,
    /// When each of its records was written.
    marks: BTreeMap<Mark, SystemTime>,
    /// When the directory had last changed, at each of the last two looks.
    changed: [Option<SystemTime>; 2],
}

impl Keeper {
    /// It is the task of the job's owner that works in a keeper's directory.
    pub fn find(steps: &Steps, job: &GrantedJob, cgroups: &Hierarchy) -> Option<Self> {
        let steps = steps.of(job.id).filter(|step| step.is_batch != job.has_several_nodes);
        let is_owners = |task: &Process| Status::of(task.pid).is_ok_and(|status| status.is_of(job.user_id));
        let prefix = format!("{DIRECTORY}{}.", job.id);
        steps
            .flat_map(|step| step.processes())
            .filter(is_owners)
            .find_map(|process| {
                let path = process.cwd().ok()?;
                let directory = open_directory(&process, &path, &prefix, job.user_id)?;
                let own = process.cgroups().ok()?.0;
                Some(Self {
                    freezer: cgroups.freezer_of(&own),
                    cgroups: own,
                    process,
                    prefix: prefix.clone(),
                    user_id: job.user_id,
                    directory,
                    path,
                    is_locked: false,
                    marks: BTreeMap::new(),
                    changed: [None; 2],
                })
            })
    }

    /// Its records, or nothing once it has exited. An idle keeper costs two system calls.
    pub fn look(&mut self) -> Option<&BTreeMap<Mark, SystemTime>> {
        match self.process.cwd() {
            Ok(path) if path == self.path => {}
            // A cleaner of /tmp makes the keeper move to a new one.
            Ok(path) => {
                if let Some(directory) = open_directory(&self.process, &path, &self.prefix, self.user_id) {
                    (self.directory, self.is_locked, self.changed) = (directory, false, [None; 2]);
                    self.path = path;
                }
            }
            Err(ProcError::NotFound(_)) => return None,
            Err(_) if Status::of(self.process.pid).is_ok_and(|status| !status.has_exited()) => {}
            Err(_) => return None,
        }
        // A file that comes within the same tick of the kernel's clock as our look leaves the time as it is.
        let changed = self.directory.metadata().and_then(|it| it.modified()).ok();
        let marks = match self.changed == [changed; 2] {
            true => Vec::from_iter(self.marks.keys().copied()),
            false => recorded_signals().map(Mark::Signal).chain([Mark::Ending]).collect(),
        };
        self.changed = [self.changed[1], changed];
        let written = |mark: Mark| Some((mark, self.written_at(&file_of(mark))?));
        self.marks = marks.into_iter().filter_map(written).collect();
        Some(&self.marks)
    }

    /// Slurm freezes a suspended job's cgroup, or without cgroups sends it SIGSTOP.
    pub fn is_suspended(&self, cgroups: &Hierarchy) -> bool {
        self.freezer.as_ref().is_some_and(|freezer| cgroups.is_frozen(freezer))
            || Status::of(self.process.pid).is_ok_and(|status| status.is_stopped())
    }

    /// The record of that signal which an agent has passed on to this pod.
    pub fn passed(&self, signal: &str, pod_uid: &str) -> Option<SystemTime> {
        self.written_at(&format!("{PASSED_FILE}{signal}.{pod_uid}"))
    }

    /// For the next agent. Where there is no room for the note, that one may pass the signal on again.
    pub fn note_passed(&self, signal: &str, pod_uid: &str, written: SystemTime) {
        let note = format!("{PASSED_FILE}{signal}.{pod_uid}");
        _ = rustix::fs::unlinkat(&self.directory, &note, AtFlags::empty());
        _ = self.create(&note).map(|note| note.set_modified(written));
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
        let file = rustix::fs::openat(&self.directory, name, flags, Mode::RUSR | Mode::WUSR).ok()?;
        // A tether must be able to write it later.
        std::os::unix::fs::fchown(&file, Some(self.user_id), None).ok()?;
        Some(file.into())
    }

    /// While the directory is locked the keeper stays, even where it cannot see the pod's processes.
    pub fn hold(&mut self, is_held: bool) {
        // The keeper takes the lock itself to test it. The next look tries again.
        self.is_locked = match (self.is_locked, is_held) {
            (false, true) => self.directory.try_lock_shared().is_ok(),
            (true, false) => self.directory.unlock().is_err(),
            (is_locked, _) => is_locked,
        };
    }

    fn written_at(&self, name: &str) -> Option<SystemTime> {
        let stat = rustix::fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        let (seconds, nanoseconds) = (stat.st_mtime.try_into().ok()?, stat.st_mtime_nsec.try_into().ok()?);
        SystemTime::UNIX_EPOCH.checked_add(std::time::Duration::new(seconds, nanoseconds))
    }
}

fn file_of(mark: Mark) -> String {
    match mark {
        Mark::Ending => ENDING_FILE.to_owned(),
        Mark::Signal(name) => format!("{SIGNAL_FILE}{name}"),
    }
}

/// By the process's working directory, which also leads into a job's private /tmp. `path` is that directory's name.
fn open_directory(process: &Process, path: &std::path::Path, prefix: &str, user_id: u32) -> Option<File> {
    path.file_name()?.to_str().filter(|name| name.starts_with(prefix))?;
    let link = format!("/proc/{}/cwd", process.pid);
    let directory = Patient::Process(process.pid).read(move || {
        let directory = File::open(link).ok()?;
        let is_local = !REMOTE_FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&directory).ok()?.f_type.into());
        (is_local && directory.metadata().ok()?.uid() == user_id).then_some(directory)
    })??;
    // Or it has moved meanwhile, or has gone and left its number to another.
    (process.cwd().ok()? == path).then_some(directory)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::Path;
    use std::process::{Child, Command, Stdio};
    use std::time::Duration;

    use super::*;
    use crate::steps::Step;

    fn job() -> GrantedJob {
        GrantedJob {
            id: 7,
            user_id: rustix::process::getuid().as_raw(),
            ..GrantedJob::default()
        }
    }

    /// A task of job 7's batch step in each directory. They end with their input.
    fn tasks_in<const N: usize>(directories: [&Path; N]) -> ([Child; N], Steps) {
        let start = |directory| Command::new("cat").stdin(Stdio::piped()).current_dir(directory).spawn();
        let children = directories.map(|directory| start(directory).unwrap());
        let step = Step {
            job: 7,
            is_batch: true,
            age: Duration::ZERO,
            tasks: children.iter().map(|child| child.id().cast_signed()).collect(),
        };
        let steps = Steps {
            steps: vec![step],
            ..Steps::default()
        };
        (children, steps)
    }

    fn directory_of(job: u32) -> tempfile::TempDir {
        tempfile::TempDir::with_prefix(format!("{DIRECTORY}{job}.")).unwrap()
    }

    fn find(steps: &Steps, job: &GrantedJob) -> Option<Keeper> {
        Keeper::find(steps, job, &Hierarchy::at("/missing".as_ref()))
    }

    /// On a busy machine a read can take too long.
    fn await_keeper(steps: &Steps) -> Keeper {
        (0..100).find_map(|_| find(steps, &job())).unwrap()
    }

    #[test]
    fn the_keeper_is_the_owners_task_in_the_jobs_directory_and_no_helper_before_it() {
        let (own, other) = (directory_of(7), directory_of(8));
        let (children, steps) = tasks_in(["/".as_ref(), other.path(), own.path()]);
        assert!(find(&steps, &GrantedJob { id: 8, ..job() }).is_none());
        assert!(find(&steps, &GrantedJob { user_id: 4242, ..job() }).is_none());
        let mut keeper = await_keeper(&steps);
        assert_eq!(keeper.process.pid, steps.steps[0].tasks[2]);
        keeper.beat("uid");
        assert_eq!([own, other].map(|it| it.path().read_dir().unwrap().count()), [2, 0]);
        children.into_iter().for_each(|mut child| _ = child.wait().unwrap());
        assert_eq!(keeper.look(), None);
    }

    #[test]
    fn links_in_the_keepers_directory_lead_nowhere() {
        let directory = directory_of(7);
        let (absent, present) = (directory.path().join("absent"), directory.path().join("present"));
        std::fs::write(&present, "text").unwrap();
        for (target, name) in [(&absent, "beat"), (&present, "pod.uid"), (&present, "passed.USR1.uid")] {
            symlink(target, directory.path().join(name)).unwrap();
        }
        let ([mut child], steps) = tasks_in([directory.path()]);
        let (keeper, at) = (await_keeper(&steps), SystemTime::UNIX_EPOCH);
        keeper.beat("uid");
        keeper.beat("other");
        assert!(directory.path().join("pod.other").exists());
        keeper.note_passed("USR1", "uid", at);
        assert_eq!(["uid", "other"].map(|pod| keeper.passed("USR1", pod)), [Some(at), None]);
        assert_ne!(present.metadata().unwrap().modified().unwrap(), at);
        assert!(!absent.exists() && std::fs::read_to_string(present).unwrap() == "text");
        child.wait().unwrap();
    }

    #[test]
    fn a_record_that_is_written_again_is_seen_though_the_directory_has_not_changed() {
        let directory = directory_of(7);
        let record = File::create(directory.path().join("signal.USR1")).unwrap();
        let ([mut child], steps) = tasks_in([directory.path()]);
        let mut keeper = await_keeper(&steps);
        for second in 1..5 {
            let at = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            record.set_modified(at).unwrap();
            assert_eq!(keeper.look(), Some(&[(Mark::Signal("USR1"), at)].into()));
        }
        child.wait().unwrap();
    }
}
