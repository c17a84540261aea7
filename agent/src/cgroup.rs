//! Reads and writes cgroups, of version 1 or 2.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use common::units::hostlist;
use procfs::ProcessCGroup;
use rustix::process::{Pid, Signal, kill_process};

/// In the name of the cgroup under which the kubelet keeps all pods.
pub const PODS_ROOT: &str = "kubepods";
pub const CPUS: &str = "cpuset.cpus";
const MEMS: &str = "cpuset.mems";
/// Of version 2, then of version 1, where the limit with swap must not fall below the one without.
const MEMORY_FILES: [&str; 4] = [
    "memory.max",
    "memory.swap.max",
    "memory.limit_in_bytes",
    "memory.memsw.limit_in_bytes",
];
/// Version 1 shows no limit as a number above this.
const UNLIMITED: u64 = 1 << 62;

pub type Cores = BTreeSet<u32>;

/// A cgroup, by its path from the root of each hierarchy.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cgroup(PathBuf);

/// What Slurm holds a job to on this node. Each part is empty unless the site constrains it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Limits {
    pub cpuset: Vec<(&'static str, String)>,
    pub memory: Vec<(&'static str, u64)>,
}

impl Cgroup {
    /// From a runtime's name for it: a path, or with the systemd driver `SLICE` or `SLICE:PREFIX:NAME`.
    /// Nothing for the root, or for a path that could lead out of its parent.
    pub fn parse(name: &str) -> Option<Self> {
        let path = match name.split(':').collect::<Vec<_>>()[..] {
            [slice, prefix, name] => slice_path(slice)?.join(format!("{prefix}-{name}.scope")),
            [slice] if !slice.contains('/') => slice_path(slice)?,
            _ => name.trim_start_matches('/').into(),
        };
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        (is_plain && path.file_name().is_some()).then_some(Self(path))
    }

    fn name(&self) -> &str {
        self.0.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// With the systemd driver, a pod's name is its parent's, then `podUID` with `_` for `-`, then `.slice`.
    fn pod_uid(&self) -> Option<String> {
        let (before, uid) = self.name().trim_end_matches(".slice").rsplit_once("pod")?;
        (before.is_empty() || before.ends_with('-')).then(|| uid.replace('_', "-"))
    }

    /// CRI-O keeps a container's monitor beside it. That must live to tell the exit code.
    pub fn is_monitor(&self) -> bool {
        self.name().starts_with("crio-conmon-")
    }

    /// A container's, and the one below it in which crun keeps the processes. A program that sizes itself reads that.
    pub fn with_cruns(&self) -> [Self; 2] {
        [Self(self.0.join("container")), self.clone()]
    }

    /// The job's, from that of one of its tasks. Its own name differs between Slurm's versions, but the next starts so.
    fn of_job(task: &str) -> Option<Self> {
        Self::parse(task.split_once("/step_")?.0)
    }
}

/// systemd starts a slice's name with its parent's.
fn slice_path(slice: &str) -> Option<PathBuf> {
    let stem = slice.strip_suffix(".slice")?;
    let parents = stem.match_indices('-').map(|(end, _)| &stem[..end]);
    Some(parents.chain([stem]).map(|name| format!("{name}.slice")).collect())
}

pub fn parse_cores(list: &str) -> Cores {
    hostlist::indexes(list).into_iter().flatten().collect()
}

#[derive(Debug)]
pub struct Hierarchy {
    root: PathBuf,
    is_unified: bool,
}

impl Hierarchy {
    pub fn at(root: &Path) -> Self {
        Self {
            root: root.into(),
            is_unified: root.join("cgroup.controllers").exists(),
        }
    }

    fn directory(&self, cgroup: &Cgroup, controller: &str) -> PathBuf {
        self.root
            .join(if self.is_unified { "" } else { controller })
            .join(&cgroup.0)
    }

    fn path(&self, cgroup: &Cgroup, file: &str) -> PathBuf {
        self.directory(cgroup, controller_of(file)).join(file)
    }

    fn read(&self, cgroup: &Cgroup, file: &str) -> Option<String> {
        let text = fs::read_to_string(self.path(cgroup, file)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// A cgroup that has gone needs nothing more.
    fn write(&self, cgroup: &Cgroup, file: &str, value: &str) -> anyhow::Result<()> {
        let path = self.path(cgroup, file);
        match fs::write(&path, value) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            written => written.with_context(|| format!("cannot write {value} to {}", path.display())),
        }
    }

    pub fn all_cores(&self) -> Cores {
        let file = if self.is_unified { "cpuset.cpus.effective" } else { CPUS };
        parse_cores(&self.read(&Cgroup::default(), file).unwrap_or_default())
    }

    pub fn exists(&self, cgroup: &Cgroup) -> bool {
        self.directory(cgroup, "pids").exists()
    }

    pub fn children(&self, cgroup: &Cgroup) -> Vec<Cgroup> {
        let entries = fs::read_dir(self.directory(cgroup, "pids")).into_iter().flatten();
        let directories = entries
            .flatten()
            .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.map(|it| Cgroup(cgroup.0.join(it.file_name()))).collect()
    }

    /// At the top, or under the kubelet's `cgroupRoot`. Further down a user might have made one.
    pub fn pods_roots(&self) -> Vec<Cgroup> {
        let is_root = |cgroup: &Cgroup| cgroup.name().contains(PODS_ROOT);
        let (mut roots, others): (Vec<_>, Vec<_>) = self.children(&Cgroup::default()).into_iter().partition(is_root);
        roots.extend(others.iter().flat_map(|other| self.children(other)).filter(is_root));
        roots
    }

    /// Each with its UID. Some are in a cgroup of their QoS class.
    pub fn pods(&self, root: &Cgroup) -> Vec<(String, Cgroup)> {
        let within = |child: Cgroup| match child.pod_uid() {
            Some(_) => vec![child],
            None => self.children(&child),
        };
        let all = self.children(root).into_iter().flat_map(within);
        all.filter_map(|pod| Some((pod.pod_uid()?, pod))).collect()
    }

    fn of_controller<'a>(&self, task: &'a [ProcessCGroup], controller: &'a str) -> impl Iterator<Item = &'a str> {
        let is_unified = self.is_unified;
        let holds = move |it: &&ProcessCGroup| is_unified || it.controllers.iter().any(|it| it == controller);
        task.iter().filter(holds).map(|it| it.pathname.as_str())
    }

    /// `task` is the cgroups of a process.
    pub fn freezer_of(&self, task: &[ProcessCGroup]) -> Option<Cgroup> {
        self.of_controller(task, "freezer").find_map(Cgroup::parse)
    }

    /// By its own setting or by that of a cgroup above it.
    pub fn is_frozen(&self, cgroup: &Cgroup) -> bool {
        match self.is_unified {
            true => self
                .read(cgroup, "cgroup.events")
                .is_some_and(|it| it.contains("frozen 1")),
            false => self.read(cgroup, "freezer.state").is_some_and(|it| it != "THAWED"),
        }
    }

    pub fn set_frozen(&self, cgroup: &Cgroup, is_frozen: bool) -> anyhow::Result<()> {
        match self.is_unified {
            true => self.write(cgroup, "cgroup.freeze", if is_frozen { "1" } else { "0" }),
            false => self.write(cgroup, "freezer.state", if is_frozen { "FROZEN" } else { "THAWED" }),
        }
    }

    /// `task` is the cgroups of one of the job's processes.
    pub fn job_limits(&self, task: &[ProcessCGroup]) -> Limits {
        let read = |file: &'static str| {
            let job = self.of_controller(task, controller_of(file)).find_map(Cgroup::of_job)?;
            Some((file, self.read(&job, file)?))
        };
        let memory = MEMORY_FILES.into_iter().filter_map(read);
        Limits {
            cpuset: [CPUS, MEMS].into_iter().filter_map(read).collect(),
            memory: memory
                .filter_map(|(file, text)| Some((file, text.parse().ok().filter(|bytes| *bytes < UNLIMITED)?)))
                .collect(),
        }
    }

    pub fn set_cpuset(&self, cgroup: &Cgroup, file: &str, list: &str) -> anyhow::Result<()> {
        match self.read(cgroup, file) {
            Some(present) if parse_cores(&present) == parse_cores(list) => Ok(()),
            _ => self.write(cgroup, file, list),
        }
    }

    /// Whether [`Self::lower_memory`] would leave the limit on RAM as it is.
    pub fn is_within(&self, cgroup: &Cgroup, limits: &Limits, extra_bytes: u64) -> bool {
        let is_lower = |(file, bytes): &(&str, u64)| {
            let present = self.read(cgroup, file).and_then(|text| text.parse::<u64>().ok());
            present.is_some_and(|present| present <= bytes + extra_bytes)
        };
        limits.memory.first().is_some_and(is_lower)
    }

    /// A limit that is lower already stays.
    pub fn lower_memory(&self, cgroup: &Cgroup, limits: &Limits, extra_bytes: u64) -> anyhow::Result<()> {
        limits.memory.iter().try_for_each(|(file, bytes)| {
            let bytes = bytes + extra_bytes;
            match self.read(cgroup, file) {
                Some(present) if present.parse().unwrap_or(u64::MAX) > bytes => {
                    self.write(cgroup, file, &bytes.to_string())
                }
                _ => Ok(()),
            }
        })
    }

    /// With those of the cgroups below it. One that has exited is not among them, reaped or not.
    pub fn processes(&self, cgroup: &Cgroup) -> Vec<Pid> {
        let (mut found, mut left) = (Vec::new(), vec![cgroup.clone()]);
        while let Some(cgroup) = left.pop() {
            let listed = fs::read_to_string(self.directory(&cgroup, "pids").join("cgroup.procs")).unwrap_or_default();
            found.extend(listed.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
            left.extend(self.children(&cgroup));
        }
        found
    }

    /// How many processes version 1 has killed for memory. Version 2 kills a container's processes together.
    pub fn single_oom_kills(&self, cgroup: &Cgroup) -> Option<u64> {
        let text = self.read(cgroup, "memory.oom_control")?;
        text.lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }

    pub fn has_tasks(&self, cgroup: &Cgroup) -> bool {
        self.read(cgroup, "pids.current").is_some_and(|count| count != "0")
    }

    /// After this, no fork can outrun [`Self::kill`]. It works on both versions, and `cgroup.kill` does not.
    pub fn forbid_forks(&self, cgroup: &Cgroup) -> anyhow::Result<()> {
        self.write(cgroup, "pids.max", "0")
    }

    pub fn kill(&self, cgroup: &Cgroup) {
        for pid in self.processes(cgroup) {
            // It fails only for a process that has gone.
            kill_process(pid, Signal::KILL).ok();
        }
        // Version 1 lets a frozen process die only once it is thawed. Without a freezer nothing is frozen.
        self.set_frozen(cgroup, false).ok();
    }
}

fn controller_of(file: &str) -> &str {
    file.split_once('.').map_or(file, |(controller, _)| controller)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_names_give_a_path_and_none_gives_the_root() {
        let path = |name| Cgroup::parse(name).map(|cgroup| cgroup.0.display().to_string());
        assert_eq!(path("/kubepods/poda-b/c").unwrap(), "kubepods/poda-b/c");
        assert_eq!(
            path("kubepods-poda_b.slice").unwrap(),
            "kubepods.slice/kubepods-poda_b.slice"
        );
        assert_eq!(
            path("/kubepods.slice/kubepods-poda_b.slice"),
            path("kubepods-poda_b.slice")
        );
        assert_eq!(
            path("kubepods-burstable-poda.slice:cri-containerd:c").unwrap(),
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda.slice/cri-containerd-c.scope"
        );
        assert_eq!(["", "/", "/a/../..", "::"].map(path), [None, None, None, None]);
    }

    fn tree(files: &[(&str, &str)]) -> (tempfile::TempDir, Hierarchy) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        let hierarchy = Hierarchy::at(root.path());
        (root, hierarchy)
    }

    #[test]
    fn pods_are_found_under_each_drivers_names_and_a_root_of_the_kubelets_own() {
        let (_root, v2) = tree(&[
            ("cgroup.controllers", ""),
            ("kubepods/poda-1/c/x", ""),
            ("kubepods/burstable/podb-2/x", ""),
            ("k.slice/k-kubepods.slice/k-kubepods-podc_3.slice/x", ""),
            (
                "k.slice/k-kubepods.slice/k-kubepods-besteffort.slice/k-kubepods-besteffort-podd_4.slice/x",
                "",
            ),
            ("user.slice/user-1000.slice/kubepods/pode-5/x", ""),
        ]);
        let pods = v2.pods_roots().into_iter().flat_map(|root| v2.pods(&root));
        let uids = BTreeSet::from_iter(pods.map(|(uid, _)| uid));
        assert_eq!(Vec::from_iter(uids), ["a-1", "b-2", "c-3", "d-4"]);
    }

    fn task(controller: &str, pathname: &str) -> ProcessCGroup {
        ProcessCGroup {
            hierarchy: 0,
            controllers: vec![controller.into()],
            pathname: pathname.into(),
        }
    }

    #[test]
    fn the_limits_are_the_jobs_and_not_those_of_a_step_or_of_a_cgroup_that_the_owner_made() {
        let (_root, v2) = tree(&[
            ("cgroup.controllers", ""),
            ("s.scope/sEKN/cpuset.cpus", "2-3\n"),
            ("s.scope/sEKN/cpuset.mems", "\n"),
            ("s.scope/sEKN/memory.max", "4096\n"),
            ("s.scope/sEKN/memory.swap.max", "max\n"),
            ("s.scope/sEKN/step_0/cpuset.cpus", "2\n"),
        ]);
        let limits = v2.job_limits(&[task("", "/s.scope/sEKN/step_0/step_mine")]);
        assert_eq!(
            (limits.cpuset, limits.memory),
            (vec![(CPUS, "2-3".into())], vec![("memory.max", 4096)])
        );
    }

    #[test]
    fn what_the_site_does_not_constrain_has_no_limit() {
        let (_root, v1) = tree(&[
            ("cpuset/cpuset.cpus", "0-63"),
            ("memory/slurm/job_1/memory.limit_in_bytes", "9223372036854771712"),
        ]);
        let task = [task("cpuset", "/"), task("memory", "/slurm/job_1/step_batch")];
        assert_eq!(v1.job_limits(&task), Limits::default());
    }

    #[test]
    fn a_memory_limit_is_lowered_and_never_raised() {
        let (_root, v2) = tree(&[
            ("cgroup.controllers", ""),
            ("a/memory.max", "max"),
            ("b/memory.max", "10"),
        ]);
        let limits = Limits {
            memory: vec![("memory.max", 100)],
            ..Limits::default()
        };
        let after = ["/a", "/b"].map(|name| {
            let cgroup = Cgroup::parse(name).unwrap();
            v2.lower_memory(&cgroup, &limits, 5).unwrap();
            v2.read(&cgroup, "memory.max").unwrap()
        });
        assert_eq!(after, ["105", "10"]);
    }
}
