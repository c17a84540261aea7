//! The flags. Each also has an environment variable, and `docs/reference.md` is generated from them.

use accounting::AccountingFlags;
use admission::{Logins, Settings};
use clap::{Args, ValueEnum};
use jobs::JobFlags;
use runtime::flags::{Listen, SlurmFlags, TlsFlags};

#[derive(Debug, Clone, Args)]
pub struct Flags {
    #[command(flatten)]
    pub slurm: SlurmFlags,
    #[command(flatten)]
    admission: Settings,
    #[command(flatten)]
    pub jobs: JobFlags,
    #[command(flatten)]
    pub accounting: AccountingFlags,
    #[command(flatten)]
    pub tls: TlsFlags,

    /// The mark in the names of our jobs. By default it is derived from the cluster and the namespace. Changing it stops every injected pod.
    #[arg(long, value_name = "ID", value_parser = installation)]
    pub installation_id: Option<String>,

    /// Also serves the Flux Operator's MiniClusters, `flux-framework.org/v1alpha2`, unless that operator has installed its CRD.
    #[arg(long)]
    pub flux_operator_api: bool,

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
pub enum LogFormat {
    Text,
    Json,
}

impl Flags {
    pub fn admission(&self) -> Settings {
        let logins = Logins {
            ports: self.slurm.endpoints().iter().map(|endpoint| endpoint.port).collect(),
            site_user: self.slurm.webhook_ssh_destination.as_ref().map(|it| it.user.clone()),
            accounting_user: self.accounting.ssh_user.clone(),
        };
        Settings {
            logins,
            ..self.admission.clone()
        }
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
}

fn installation(text: &str) -> Result<String, &'static str> {
    let plain = (1..=32).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    plain
        .then(|| text.to_owned())
        .ok_or("use up to 32 letters, digits and dashes")
}

#[cfg(test)]
mod tests {
    use common::ssh::Endpoint;

    use super::*;

    #[test]
    fn the_originals_command_line_is_understood() {
        let settings = common::flags::parse::<Flags>(&[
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
            settings.slurm.endpoints(),
            [Endpoint {
                host: "10.0.0.1".into(),
                port: 2222
            }]
        );
        assert!(
            settings.admission.target_namespaces.matches("ml") && !settings.admission.target_namespaces.matches("html")
        );
        assert_eq!(settings.idle_flags().count(), 2);
    }

    #[test]
    fn a_placeholder_left_in_the_manifest_is_named() {
        let error = common::flags::parse::<Flags>(&["--webhook-ssh-destination=<SSH Destination>"])
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("<SSH Destination>") && error.contains("USER@HOST"),
            "{error}"
        );
    }
}
