//! The flags. Each also has an environment variable, and `docs/reference.md` is generated from them.

mod accounting;
mod rules;
mod values;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use accounting::AccountingFlags;
use clap::{ArgAction, Args, FromArgMatches, ValueEnum};
use common::api::request::{Mode, Share};
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE};
use common::slurm::script::Site;
use common::ssh::Endpoint;
pub use rules::RuleFlags;
pub use values::{Destinations, GpuResource, Listen, Patterns, duration};

#[derive(Debug, Clone, Args)]
pub struct Settings {
    /// `USER@HOST` of the login host. Name more hosts with commas, as `HOST` or `HOST:PORT`, for failover.
    #[arg(long, value_name = "USER@HOST")]
    pub webhook_ssh_destination: Option<Destinations>,
    /// The port of the login hosts.
    #[arg(long, value_name = "PORT", default_value_t = 22)]
    pub webhook_ssh_port: u16,
    /// The Secret with the site's private key and, optionally, `known_hosts`.
    #[arg(long, value_name = "NAME", default_value = "k8s-slurm-injector-ssh-id-rsa")]
    pub ssh_secret: String,
    /// Adds the `cert-authority` line to the account's `authorized_keys` if it is missing.
    #[arg(long)]
    pub enroll: bool,
    /// With `false`, for a site that takes no such line, only namespaces that bring their own key can run pods.
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub ssh_certificates: bool,
    /// Where Slurm's commands are, if a non-interactive login does not have them on its PATH.
    #[arg(long, value_name = "DIR")]
    pub slurm_bin_dir: Option<String>,
    /// The mark in the names of our jobs. By default it is derived from the cluster and the namespace. Changing it stops every injected pod.
    #[arg(long, value_name = "ID", value_parser = values::installation)]
    pub installation_id: Option<String>,

    /// Regular expressions, with commas. Pods of a namespace that one matches are injected without asking.
    #[arg(long, value_name = "PATTERNS", default_value = "", hide_default_value = true)]
    pub target_namespaces: Patterns,
    /// Who picks the node of a pod that does not say: `auto` or `slurm`.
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
    /// Also serves the Flux Operator's MiniClusters, `flux-framework.org/v1alpha2`, unless that operator has installed its CRD.
    #[arg(long)]
    pub flux_operator_api: bool,
    /// Caps a pod's grace period at `KillWait` less 10 s. With `false`, a slow pod can overlap the next job on a node without the agent.
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub cap_grace_period: bool,
    /// The shim's image.
    #[arg(long, value_name = "IMAGE", default_value = concat!("k8s-slurm-injector/shim:", env!("CARGO_PKG_VERSION")))]
    pub shim_image: String,

    #[command(flatten)]
    pub rules: RuleFlags,

    /// How long a job lasts with no heartbeat and no process of its pod.
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = values::duration)]
    pub lease: Duration,
    /// How long Kubernetes has to place a pod on the node that Slurm granted.
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = values::duration)]
    pub placement_timeout: Duration,
    /// How long a pod may hold a running job before its app starts, not counting image pulls. 0 is no limit.
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = values::limit)]
    pub start_timeout: Duration,
    /// How long a pod may hold a running job while its app keeps crashing. 0 is no limit.
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = values::limit)]
    pub idle_timeout: Duration,
    /// What becomes of a pod whose job is suspended: `stop` it, or `keep` it running and say so.
    #[arg(long, value_name = "POLICY", default_value = "stop")]
    pub on_suspend: OnSuspend,
    /// Breaks promise 4, to show that the soak's checker notices.
    #[arg(long, hide = true)]
    pub no_linger: bool,

    #[command(flatten)]
    pub accounting: AccountingFlags,

    /// Where admission reviews arrive.
    #[arg(long, value_name = "ADDRESS", default_value = ":8080")]
    pub webhook_listen_address: Listen,
    /// Where `/healthz`, `/readyz` and the metrics are served.
    #[arg(long, value_name = "ADDRESS", default_value = ":8081")]
    pub metrics_listen_address: Listen,
    /// The path of the metrics.
    #[arg(long, value_name = "PATH", default_value = "/metrics")]
    pub metrics_path: String,
    /// Names namespaces in the metrics, which any pod can read.
    #[arg(long)]
    pub metrics_names: bool,
    /// A certificate for admission, instead of our own. It is reloaded, and a `ca.crt` beside it becomes the `caBundle`.
    #[arg(long, value_name = "FILE", requires = "tls_key_file_path")]
    pub tls_cert_file_path: Option<PathBuf>,
    /// That certificate's key.
    #[arg(long, value_name = "FILE", requires = "tls_cert_file_path")]
    pub tls_key_file_path: Option<PathBuf>,
    /// The address of our Service, which the kubelet sets.
    #[arg(long, hide = true, env = "K8S_SLURM_INJECTOR_SERVICE_HOST")]
    pub service_ip: Option<IpAddr>,

    /// Logs more.
    #[arg(long)]
    pub debug: bool,
    /// Logs as `text` or `json`.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Logs as text, whatever `--log-format` says.
    #[arg(long)]
    pub development: bool,

    #[arg(long, hide = true)]
    slurm_listen_address: Option<String>,
    #[arg(long, hide = true)]
    slurm_path: Option<String>,
    #[arg(long, hide = true)]
    webhook_sm_min_scrape_interval: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnSuspend {
    Stop,
    Keep,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Settings {
    /// Each of `--gpu-resources`, with what Slurm calls it.
    pub fn gpu_kinds(&self) -> Vec<(String, common::units::Gres)> {
        let kind = |it: &GpuResource| (it.resource.clone(), it.gres.clone());
        self.gpu_resources.iter().map(kind).collect()
    }

    /// Reads flags alone, with no environment.
    pub fn from_flags(flags: &[&str]) -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new(common::api::NAME)).args_override_self(true);
        Self::from_arg_matches(&command.no_binary_name(true).try_get_matches_from(flags)?)
    }

    /// The Go original's flags that were given and do nothing here.
    pub fn idle_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("--slurm-listen-address", &self.slurm_listen_address),
            ("--slurm-path", &self.slurm_path),
            ("--webhook-sm-min-scrape-interval", &self.webhook_sm_min_scrape_interval),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, value)| value.as_ref().map(|_| flag))
    }

    pub fn logs_json(&self) -> bool {
        self.log_format == LogFormat::Json && !self.development
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        let hosts = self
            .webhook_ssh_destination
            .iter()
            .flat_map(|destinations| &destinations.hosts);
        hosts
            .map(|(host, port)| Endpoint {
                host: host.clone(),
                port: port.unwrap_or(self.webhook_ssh_port),
            })
            .collect()
    }

    /// The value of a device variable. Only NVIDIA's runtime takes CDI names there.
    pub(crate) fn device_list(&self, variable: &str, devices: &[String]) -> String {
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
    pub(crate) fn plain_devices_annotation(&self, share: Share) -> String {
        let suffix = if self.gpu_device_prefix.is_empty() {
            ""
        } else {
            ".plain"
        };
        share.annotation() + suffix
    }

    /// Whether `--gpu-resources` names this extended resource.
    pub(crate) fn maps(&self, resource: &str) -> bool {
        self.gpu_resources.iter().any(|gpu| gpu.resource == resource)
    }

    /// Those from which a container runtime reads devices.
    pub(crate) fn device_variables(&self) -> Vec<&str> {
        let mapped = self.gpu_resources.iter().map(|gpu| gpu.variable.as_str());
        Vec::from_iter(BTreeSet::from_iter(mapped.chain([NVIDIA_VARIABLE, AMD_VARIABLE])))
    }

    /// Whether the namespace's pods get the shared nodes' GPUs only through Slurm.
    pub(crate) fn guards_gpus_in(&self, namespace: &str) -> bool {
        !self.rules.allow_uninjected_gpus && !self.rules.guard_exempt_namespaces.matches(namespace)
    }

    /// How long a gated pod's job waits for its first heartbeat. The pod is yet to be placed, and then to get its sandbox.
    pub(crate) fn first_lease(&self) -> Duration {
        const SANDBOX_TIMEOUT: Duration = Duration::from_secs(60);
        self.lease.max(self.placement_timeout.saturating_add(SANDBOX_TIMEOUT))
    }

    pub fn site(&self) -> Site {
        Site {
            bin_dir: self.slurm_bin_dir.clone(),
            lease_seconds: self.lease.as_secs(),
            linger: !self.no_linger,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_originals_command_line_is_understood() {
        let settings = Settings::from_flags(&[
            "--tls-cert-file-path=/etc/webhook/certs/cert.pem",
            "--tls-key-file-path=/etc/webhook/certs/key.pem",
            "--webhook-ssh-destination=k8s@10.0.0.1",
            "--webhook-ssh-port=2222",
            "--target-namespaces=team-.*, ^ml$",
            "--webhook-listen-address=:9090",
            "--metrics-listen-address=127.0.0.1:9091",
            "--metrics-path=/m",
            "--slurm-listen-address=:8082",
            "--webhook-sm-min-scrape-interval=15s",
            "--debug",
            "--development",
        ])
        .unwrap();
        assert_eq!(
            settings.endpoints(),
            [Endpoint {
                host: "10.0.0.1".into(),
                port: 2222
            }]
        );
        assert!(settings.target_namespaces.matches("ml") && !settings.target_namespaces.matches("html"));
        assert_eq!(settings.idle_flags().count(), 2);
    }

    #[test]
    fn no_target_namespaces_means_none() {
        for flags in [&[][..], &["--target-namespaces="], &["--target-namespaces=,"]] {
            assert!(
                !Settings::from_flags(flags)
                    .unwrap()
                    .target_namespaces
                    .matches("default")
            );
        }
    }

    #[test]
    fn each_login_host_may_have_its_own_port() {
        let settings = Settings::from_flags(&["--webhook-ssh-destination=k8s@a, k8s@b:2200,[::1]:23,::2"]).unwrap();
        let endpoints: Vec<_> = settings.endpoints().iter().map(ToString::to_string).collect();
        assert_eq!(endpoints, ["a", "[b]:2200", "[::1]:23", "::2"]);
    }

    #[test]
    fn the_device_prefix_goes_before_each_of_nvidias_devices_and_no_others() {
        let settings = Settings::from_flags(&["--gpu-device-prefix=runtime.nvidia.com/gpu="]).unwrap();
        let list = |variable| settings.device_list(variable, &["GPU-a".into(), "3".into()]);
        assert_eq!(
            list("NVIDIA_VISIBLE_DEVICES"),
            "runtime.nvidia.com/gpu=GPU-a,runtime.nvidia.com/gpu=3"
        );
        assert_eq!(list("AMD_VISIBLE_DEVICES"), "GPU-a,3");
        for wrong in ["runtime.nvidia.com/gpu", "all,a/b=", "a/b= "] {
            assert!(
                Settings::from_flags(&["--gpu-device-prefix", wrong]).is_err(),
                "{wrong}"
            );
        }
    }

    #[test]
    fn a_short_lease_does_not_cut_a_placement_short() {
        let first = |flags: &[&str]| Settings::from_flags(flags).unwrap().first_lease().as_secs();
        assert_eq!([first(&[]), first(&["--lease=10s"])], [300, 180]);
    }

    #[test]
    fn a_placeholder_left_in_the_manifest_is_named() {
        let error = Settings::from_flags(&["--webhook-ssh-destination=<SSH Destination>"])
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("<SSH Destination>") && error.contains("USER@HOST"),
            "{error}"
        );
    }
}
