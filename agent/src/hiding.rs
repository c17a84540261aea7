//! Hides the GPUs from pods that are not injected. A CUDA image sets `NVIDIA_VISIBLE_DEVICES=all`, which admission
//! cannot see.

use std::path::Path;

use common::api::agent::Hiding;
use regex::RegexSet;

/// A container that is about to be created.
#[derive(Debug, Clone, Copy)]
pub struct NewContainer<'a> {
    pub namespace: &'a str,
    /// `NAME=VALUE`.
    pub env: &'a [bytes::Bytes],
    pub is_injected: bool,
    /// It is privileged or has `SYS_ADMIN`, as monitoring exporters do.
    pub is_admin: bool,
}

/// Read each time, since the kubelet brings new settings in the same file.
pub fn read(file: &Path) -> Hiding {
    serde_json::from_slice(&std::fs::read(file).unwrap_or_default()).unwrap_or_default()
}

/// The variables to overwrite.
pub fn variables(hiding: &Hiding, container: NewContainer<'_>) -> Vec<(String, String)> {
    let gives_devices = |(name, hidden): &(&String, &String)| {
        let mut values = container
            .env
            .iter()
            .filter_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        values.any(|value| !["", "none", hidden].map(str::as_bytes).contains(&value))
    };
    let set = Vec::from_iter(
        hiding
            .variables
            .iter()
            .filter(gives_devices)
            .map(|(name, value)| (name.clone(), value.clone())),
    );
    let is_exempt = || RegexSet::new(&hiding.exempt_namespaces).is_ok_and(|set| set.is_match(container.namespace));
    if set.is_empty() || container.is_injected || container.is_admin || is_exempt() {
        return Vec::new();
    }
    set
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_container_of_a_pod_outside_slurm_loses_the_gpus_of_its_image() {
        let hiding = Hiding {
            exempt_namespaces: vec!["^kube-".into()],
            variables: [("GPUS".into(), "void".into()), ("OTHERS".into(), "none".into())].into(),
        };
        let plain = NewContainer {
            namespace: "team",
            env: &["GPUS=all".into(), "OTHERS=none".into(), "OTHERS_TOO=1".into()],
            is_injected: false,
            is_admin: false,
        };
        assert_eq!(variables(&hiding, plain), [("GPUS".into(), "void".into())]);
        for spared in [
            NewContainer {
                namespace: "kube-flannel",
                ..plain
            },
            NewContainer {
                is_injected: true,
                ..plain
            },
            NewContainer {
                is_admin: true,
                ..plain
            },
        ] {
            assert_eq!(variables(&hiding, spared), []);
        }
        assert_eq!(variables(&Hiding::default(), plain), []);
    }
}
