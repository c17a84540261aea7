//! The flags that say how pods are admitted.

mod rules;
mod values;

use std::collections::BTreeSet;
use std::net::IpAddr;

use clap::{ArgAction, Args};
use common::api::request::{GpuOption, Mode, Share};
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE};
use common::units::Gres;
pub(crate) use rules::RuleFlags;
pub(crate) use values::NVIDIAS_CLASS;
pub use values::{DeviceClass, DeviceClasses, GpuResource, Patterns};

#[derive(Debug, Clone, Args)]
pub struct Settings {
    /// Regular expressions, with commas. Pods of a namespace that one matches are injected without asking.
    #[arg(long, value_name = "PATTERNS", default_value = "", hide_default_value = true)]
    pub target_namespaces: Patterns,
    /// Who picks the node of a pod that does not say: `auto`, `kubernetes` or `slurm`.
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = values::default_mode)]
    pub default_mode: Mode,
    /// Maps an extended resource to a GRES and to the variable that exposes it. Give several with commas.
    #[arg(
        long = "gpu-resources",
        value_name = "RESOURCE=GRES[:TYPE][@VARIABLE]",
        default_value = "nvidia.com/gpu=gpu",
        value_delimiter = ','
    )]
    pub gpu_resources: Vec<GpuResource>,
    /// Maps a DeviceClass to a GRES, for pods that ask by a ResourceClaimTemplate. Give several with commas, or none to make no claims.
    #[arg(long, value_name = "CLASS=GRES[:TYPE]", default_value = "gpu.nvidia.com=gpu")]
    pub gpu_device_classes: DeviceClasses,
    /// How `sbatch` asks for GPUs: `gres`, `gpus` or `gpus-per-node`. `kubectl slurm doctor` finds which the site takes.
    #[arg(long, value_name = "OPTION", default_value = "gres", value_parser = values::gpu_option)]
    pub gpu_option: GpuOption,
    /// The `runtimeClassName` for pods with GPUs that name none. NVIDIA's GPU Operator needs `nvidia` from 25.10, and the next flag too.
    #[arg(long, value_name = "NAME")]
    pub runtime_class: Option<String>,
    /// Goes before each device in `NVIDIA_VISIBLE_DEVICES`. The GPU Operator's `nvidia` class needs `runtime.nvidia.com/gpu=`.
    #[arg(long, value_name = "PREFIX", default_value = "", hide_default_value = true, value_parser = values::device_prefix)]
    pub gpu_device_prefix: String,
    /// The memory of a pod that asks for none, for a site whose default is the whole node's.
    #[arg(long = "default-memory", value_name = "SIZE", value_parser = values::mebibytes)]
    pub default_memory_mib: Option<u64>,
    /// Never passes `--mem`, for a site that rejects it.
    #[arg(long)]
    pub omit_memory: bool,
    /// Gives a pod's containers memory limits that come to its job's memory. It does nothing with `--omit-memory`.
    #[arg(long)]
    pub enforce_memory: bool,
    /// Caps a pod's grace period at `KillWait` less 10 s. With `false`, a slow pod can overlap the next job on a node without the agent.
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub cap_grace_period: bool,
    /// The shim's image.
    #[arg(long, value_name = "IMAGE", default_value = concat!("k8s-slurm-injector/shim:", env!("CARGO_PKG_VERSION")))]
    pub shim_image: String,
    /// The address of our Service, which the kubelet sets.
    #[arg(long, hide = true, env = "K8S_SLURM_INJECTOR_SERVICE_HOST")]
    pub service_ip: Option<IpAddr>,
    #[command(flatten)]
    pub rules: RuleFlags,
    #[arg(skip)]
    pub logins: Logins,
}

/// What admission must know of the flags that say how we log in.
#[derive(Debug, Clone, Default)]
pub struct Logins {
    pub ports: Vec<u16>,
    pub site_user: Option<String>,
    pub accounting_user: Option<String>,
}

impl Settings {
    /// One of `--gpu-resources`. Where that has `nvidia.com/gpu`, each MIG resource stands for the type of its profile.
    pub(crate) fn gpu_resource(&self, name: &str) -> Option<GpuResource> {
        let mapped = |name: &str| self.gpu_resources.iter().find(|gpu| gpu.resource == name);
        mapped(name).cloned().or_else(|| {
            let profile = name.strip_prefix("nvidia.com/mig-")?;
            Some(GpuResource {
                resource: name.to_owned(),
                gres: Gres::parse(&format!("{}:{profile}:1", Gres::GPU)).filter(Gres::is_slice)?,
                variable: mapped("nvidia.com/gpu")?.variable.clone(),
            })
        })
    }

    /// All of `--gpu-resources`, and then the MIG resources among these names.
    pub(crate) fn gpu_resources_with<'a>(&self, names: impl Iterator<Item = &'a str>) -> Vec<GpuResource> {
        // No GPU has as many profiles, and each costs a pass over the containers.
        const MOST_PROFILES: usize = 64;
        let named = BTreeSet::from_iter(names)
            .into_iter()
            .filter_map(|name| self.gpu_resource(name));
        let slices = named.filter(|it| !self.gpu_resources.contains(it)).take(MOST_PROFILES);
        self.gpu_resources.iter().cloned().chain(slices).collect()
    }

    /// The value of a device variable. Only NVIDIA's runtime takes CDI names there.
    pub fn device_list(&self, variable: &str, devices: &[String]) -> String {
        let prefix = if variable == NVIDIA_VARIABLE {
            self.gpu_device_prefix.as_str()
        } else {
            ""
        };
        devices
            .iter()
            .map(|device| format!("{prefix}{device}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The annotation that has a share's devices without `--gpu-device-prefix`.
    pub fn plain_devices_annotation(&self, share: Share) -> String {
        let suffix = if self.gpu_device_prefix.is_empty() {
            ""
        } else {
            ".plain"
        };
        share.annotation() + suffix
    }

    /// Whether this extended resource becomes a request to Slurm.
    pub(crate) fn maps(&self, resource: &str) -> bool {
        self.gpu_resource(resource).is_some()
    }

    /// Those from which a container runtime reads devices.
    pub fn device_variables(&self) -> Vec<&str> {
        let mapped = self.gpu_resources.iter().map(|gpu| gpu.variable.as_str());
        Vec::from_iter(BTreeSet::from_iter(mapped.chain([NVIDIA_VARIABLE, AMD_VARIABLE])))
    }

    /// Whether the namespace's pods get the shared nodes' GPUs only through Slurm.
    pub(crate) fn guards_gpus_in(&self, namespace: &str) -> bool {
        !self.rules.allow_uninjected_gpus && !self.rules.guard_exempt_namespaces.matches(namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_target_namespaces_means_none() {
        for flags in [&[][..], &["--target-namespaces="], &["--target-namespaces=,"]] {
            assert!(
                !common::flags::parse::<Settings>(flags)
                    .unwrap()
                    .target_namespaces
                    .matches("default")
            );
        }
    }

    #[test]
    fn the_device_prefix_goes_before_each_of_nvidias_devices_and_no_others() {
        let settings = common::flags::parse::<Settings>(&["--gpu-device-prefix=runtime.nvidia.com/gpu="]).unwrap();
        let list = |variable| settings.device_list(variable, &["GPU-a".into(), "3".into()]);
        assert_eq!(
            list("NVIDIA_VISIBLE_DEVICES"),
            "runtime.nvidia.com/gpu=GPU-a,runtime.nvidia.com/gpu=3"
        );
        assert_eq!(list("AMD_VISIBLE_DEVICES"), "GPU-a,3");
        for wrong in ["runtime.nvidia.com/gpu", "all,a/b=", "a/b= "] {
            assert!(
                common::flags::parse::<Settings>(&["--gpu-device-prefix", wrong]).is_err(),
                "{wrong}"
            );
        }
    }
}
