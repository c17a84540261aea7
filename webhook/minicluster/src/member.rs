//! What the controller reads from a pod of the cluster.

use common::api::keys::annotation;
use common::api::minicluster::JOINED;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use kube::ResourceExt;

use super::status::{Progress, Reason};
use super::template::INDEX_KEY;

#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub rank: u32,
    pub pod: &'a Pod,
}

/// In the order of ranks. Of two pods with one rank, the newer comes first.
pub fn members(pods: &[Pod]) -> Vec<Member<'_>> {
    let member = |pod| {
        Some(Member {
            rank: Pod::annotations(pod).get(INDEX_KEY)?.parse().ok()?,
            pod,
        })
    };
    let mut members: Vec<_> = pods.iter().filter_map(member).collect();
    members.sort_by_key(|member| (member.rank, std::cmp::Reverse(member.pod.creation_timestamp())));
    members
}

impl<'a> Member<'a> {
    pub fn annotation(self, name: &str) -> Option<&'a str> {
        self.pod
            .annotations()
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    pub fn phase(self) -> Option<&'a str> {
        self.pod.status.as_ref()?.phase.as_deref()
    }

    /// Neither ended nor being deleted.
    pub fn is_live(self) -> bool {
        !matches!(self.phase(), Some("Succeeded" | "Failed")) && self.pod.metadata.deletion_timestamp.is_none()
    }

    pub fn node(self) -> Option<&'a str> {
        self.pod.spec.as_ref()?.node_name.as_deref()
    }

    /// The others are sidecars, and so among the init containers.
    fn main(self) -> Option<&'a ContainerStatus> {
        let name = &self.pod.spec.as_ref()?.containers.first()?.name;
        self.pod
            .status
            .as_ref()?
            .container_statuses
            .as_ref()?
            .iter()
            .find(|status| status.name == *name)
    }

    pub fn is_up(self) -> bool {
        self.is_live() && self.main().is_some_and(|main| main.started == Some(true))
    }

    pub fn end(self) -> Option<&'a ContainerStateTerminated> {
        self.main()?.state.as_ref()?.terminated.as_ref()
    }

    pub fn joined_before_it_ended(self) -> bool {
        self.end().is_some_and(|end| end.message.as_deref() == Some(JOINED))
    }

    /// What keeps a live pod from being up, if Slurm or Kubernetes has said.
    pub fn obstacle(self) -> Option<String> {
        if self.annotation(annotation::GRANTED).is_none() {
            return self.annotation(annotation::REASON).map(str::to_owned);
        }
        let status = self.pod.status.as_ref()?;
        let containers = status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .flatten();
        let mut waiting = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref());
        waiting.find_map(|waiting| waiting.message.clone())
    }

    pub fn failure(self) -> Progress {
        let (status, name) = (self.pod.status.as_ref(), self.pod.name_any());
        if let Some(why) = self.annotation(annotation::STOPPED) {
            let more = self.annotation(annotation::REASON).unwrap_or(why);
            return Reason::StoppedBySlurm.because(format!("{name} lost its Slurm job: {more}"));
        }
        if let Some(status) = status
            && let (Some(reason), Some(message)) = (&status.reason, &status.message)
        {
            return Reason::Kubernetes(reason.clone()).because(format!("{name}: {message}"));
        }
        match self.end() {
            Some(end) if self.pod.metadata.deletion_timestamp.is_none() => {
                let known = [&end.reason, &end.message].into_iter().flatten();
                let more: String = known
                    .filter(|text| *text != "Error" && *text != JOINED)
                    .map(|text| format!(": {text}"))
                    .collect();
                Reason::CommandFailed.because(format!("{name} exited with code {}{more}", end.exit_code))
            }
            _ => Reason::PodLost.because(format!("{name} was deleted, or could not start")),
        }
    }
}

/// A pod of the given rank, with `changes` merged in.
#[cfg(test)]
pub fn example(rank: u32, changes: &serde_json::Value) -> Pod {
    let mut pod = serde_json::json!({
        "metadata": { "name": format!("sim-{rank}-x"), "annotations": { INDEX_KEY: rank.to_string() } },
        "spec": { "containers": [{ "name": "sim" }] },
    });
    json_patch::merge(&mut pod, changes);
    serde_json::from_value(pod).unwrap()
}
