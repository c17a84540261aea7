//! What follows from a MiniCluster's spec: its sizes, its names, and the part that each container plays.

use common::api::minicluster::{MiniClusterConfig, RUN_DIR};
use kube::ResourceExt;

use super::container::Container;
use super::flux::{LeadBroker, View};
use super::group::Group;
use super::spec::{MiniCluster, MiniClusterSpec, NO_DEADLINE};

/// On everything that we make for one MiniCluster. The value is its name.
pub const CLUSTER_LABEL: &str = "k8s-slurm-injector.io/minicluster";
/// `members` or `services`.
pub const PART_LABEL: &str = "k8s-slurm-injector.io/part";
/// On a headless Service of ours, and on the pods that it names.
pub const HEADLESS_LABEL: &str = "k8s-slurm-injector.io/headless";

/// The Flux Operator's, for autoscalers.
pub const SCALE_LABEL: &str = "hpa-selector";
pub const DEFAULT_FLUX_MOUNT: &str = "/mnt/flux";
/// What the Flux Operator gives a Job.
const USUAL_RETRIES: u32 = 100;

/// The two Jobs of a MiniCluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Members,
    Services,
}

/// What the entry script does in a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Plain,
    Launcher,
    Flux,
    Beside,
}

#[derive(Debug)]
pub struct NamedContainer<'a> {
    pub name: String,
    pub container: &'a Container,
    pub is_main: bool,
    /// `None` where the container runs without the entry script.
    pub role: Option<Role>,
}

#[derive(Debug)]
pub struct Layout<'a> {
    pub cluster: &'a MiniCluster,
    pub group: Group,
    pub spec: &'a MiniClusterSpec,
    pub namespace: &'a str,
    pub name: String,
    pub uid: String,
    /// The size of the gang.
    pub least: u32,
    pub greatest: u32,
}

impl<'a> Layout<'a> {
    pub fn of(cluster: &'a MiniCluster) -> Self {
        let spec = &cluster.spec;
        let (least, greatest) = match &cluster.status {
            Some(status) => (status.minimum_size, status.maximum_size),
            None => (spec.min_size.unwrap_or(spec.size), spec.max_size.unwrap_or(spec.size)),
        };
        Self {
            cluster,
            group: Group::of(cluster),
            spec,
            namespace: cluster.metadata.namespace.as_deref().unwrap_or_default(),
            name: cluster.name_any(),
            uid: cluster.uid().unwrap_or_default(),
            least,
            greatest,
        }
    }

    pub fn is_elastic(&self) -> bool {
        self.greatest > self.least
    }

    pub fn parts(&self) -> Vec<Part> {
        if self.spec.services.is_empty() {
            vec![Part::Members]
        } else {
            vec![Part::Services, Part::Members]
        }
    }

    pub fn job_name(&self, part: Part) -> String {
        match part {
            Part::Members => self.name.clone(),
            Part::Services => format!("{}-services", self.name),
        }
    }

    /// A name that no earlier MiniCluster of the same name had, so that its last pods stay out of our gang.
    pub fn unique_name(&self, part: Part) -> String {
        format!(
            "{}-{}",
            self.job_name(part),
            self.uid.chars().take(8).collect::<String>()
        )
    }

    pub fn selector(&self) -> String {
        format!("{CLUSTER_LABEL}={},{PART_LABEL}={}", self.name, Part::Members)
    }

    /// For `status.selector`.
    pub fn scale_selector(&self) -> String {
        match self.group {
            Group::Ours => self.selector(),
            Group::FluxOperator => format!("{SCALE_LABEL}={}", self.name),
        }
    }

    /// Otherwise it is a Job's. The operator's clients know that pod by its exact name.
    pub fn is_bare_pod(&self, part: Part) -> bool {
        (self.group, part) == (Group::FluxOperator, Part::Services)
    }

    /// Present if this MiniCluster is a follower.
    pub fn lead_broker(&self) -> Option<&'a LeadBroker> {
        let lead = self.spec.flux.bursting.as_ref()?.lead_broker.as_ref();
        lead.filter(|lead| !lead.address.is_empty())
    }

    pub fn view(&self) -> Option<&'a View> {
        self.spec.flux.container.as_ref().filter(|view| !view.disable)
    }

    /// Where the view is, and Flux's files in the operator's layout.
    pub fn flux_mount(&self) -> Option<&'a str> {
        let view = self.spec.flux.container.as_ref()?;
        let is_used = !view.disable || view.mount_path.is_some() || self.group == Group::FluxOperator;
        is_used.then(|| view.mount_path.as_deref().unwrap_or(DEFAULT_FLUX_MOUNT))
    }

    pub fn flux_socket(&self) -> String {
        self.flux_mount().map_or(format!("{RUN_DIR}/flux/local"), |mount| {
            format!("{mount}/config/run/flux/local")
        })
    }

    pub fn retries(&self) -> Option<u32> {
        let restarts = self.spec.pod.restart_policy.as_deref() == Some("OnFailure");
        self.spec
            .backoff_limit
            .or(restarts.then_some(USUAL_RETRIES))
            .filter(|retries| *retries > 0)
    }

    pub fn slots(&self) -> u32 {
        self.spec.tasks.div_ceil(self.spec.size.max(1)).max(1)
    }

    pub fn tasks(&self) -> u32 {
        if self.spec.tasks == 0 {
            self.spec.size
        } else {
            self.spec.tasks
        }
    }

    pub fn deadline(&self) -> Option<i64> {
        Some(self.spec.deadline_seconds).filter(|seconds| *seconds != NO_DEADLINE)
    }

    pub fn containers(&self, part: Part) -> Vec<NamedContainer<'a>> {
        let (containers, main) = match part {
            Part::Members => {
                let leader = self
                    .spec
                    .containers
                    .iter()
                    .position(|each| each.run_flux || each.launcher);
                (&self.spec.containers, leader.or(Some(0)))
            }
            Part::Services => (&self.spec.services, None),
        };
        let named = |(index, container): (usize, &'a Container)| {
            let is_main = main == Some(index);
            let role = match () {
                () if container.no_wrap_entrypoint => None,
                () if container.run_flux => Some(Role::Flux),
                () if container.launcher => Some(Role::Launcher),
                () if is_main => (container.text().is_some() || self.spec.interactive).then_some(Role::Plain),
                () => container.text().map(|_| Role::Beside),
            };
            let name = match &container.name {
                Some(name) => name.clone(),
                None if is_main => self.name.clone(),
                None => format!("container-{index}"),
            };
            NamedContainer {
                name,
                container,
                is_main,
                role,
            }
        };
        containers.iter().enumerate().map(named).collect()
    }

    pub fn main(&self) -> Option<NamedContainer<'a>> {
        self.containers(Part::Members).into_iter().find(|named| named.is_main)
    }

    pub fn role(&self) -> Option<Role> {
        self.main()?.role
    }

    pub fn config(&self) -> MiniClusterConfig {
        let role = self.role();
        MiniClusterConfig {
            id: self.uid.clone(),
            name: self.name.clone(),
            service: self.spec.network.headless_name.clone(),
            quorum: self.least,
            expected: if self.spec.interactive {
                self.least
            } else {
                self.spec.size
            },
            slots: self.slots(),
            remote_shell: role == Some(Role::Launcher),
            flux: role == Some(Role::Flux) && self.lead_broker().is_none(),
            only_lead_is_named: self.spec.flux.minimal_service,
            stay: self.spec.interactive && role != Some(Role::Flux),
            quiet: self.spec.logging.quiet,
            timed: self.spec.logging.timed,
        }
    }
}

#[cfg(test)]
fn example_in(group: Group, spec: serde_json::Value) -> MiniCluster {
    let metadata = serde_json::json!({ "name": "sim", "namespace": "lab", "uid": "0123456789ab" });
    let mut object =
        serde_json::json!({ "apiVersion": group.resource().api_version, "kind": "MiniCluster", "metadata": metadata });
    object["spec"] = spec;
    super::group::read(&serde_json::from_value(object).unwrap()).unwrap().0
}

#[cfg(test)]
pub fn example(spec: serde_json::Value) -> MiniCluster {
    example_in(Group::Ours, spec)
}

#[cfg(test)]
pub fn operators_example(spec: serde_json::Value) -> MiniCluster {
    example_in(Group::FluxOperator, spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_main_container_is_the_one_that_leads_else_the_first() {
        let roles = |containers| {
            let cluster = example(json!({ "containers": containers }));
            Layout::of(&cluster)
                .containers(Part::Members)
                .into_iter()
                .map(|named| (named.name, named.role))
                .collect::<Vec<_>>()
        };
        let (bare, plain) = (json!({ "image": "i" }), json!({ "image": "i", "command": "true" }));
        assert_eq!(
            roles(json!([plain, bare])),
            [("sim".into(), Some(Role::Plain)), ("container-1".into(), None)]
        );
        assert_eq!(
            roles(json!([plain, { "image": "i", "runFlux": true, "launcher": true }])),
            [
                ("container-0".into(), Some(Role::Beside)),
                ("sim".into(), Some(Role::Flux))
            ]
        );
    }

    #[test]
    fn every_task_has_a_slot() {
        for (size, tasks, slots, total) in [(2, 1, 1, 1), (2, 4, 2, 4), (2, 5, 3, 5), (3, 0, 1, 3)] {
            let cluster = example(json!({ "size": size, "tasks": tasks, "containers": [{ "image": "i" }] }));
            let layout = Layout::of(&cluster);
            assert_eq!(
                (layout.slots(), layout.tasks()),
                (slots, total),
                "{tasks} tasks in {size} pods"
            );
        }
    }
}
