//! The flags of the logins and the certificates, and values that other crates' flags have too.

use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::{ArgAction, Args};
use common::slurm::script::Site;
use common::ssh::Endpoint;
use common::units::is_name;

#[derive(Debug, Clone, Args)]
pub struct SlurmFlags {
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
    /// How long a job lasts with no heartbeat and no process of its pod.
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    pub lease: Duration,
    /// Breaks promise 4, to show that the soak's checker notices.
    #[arg(long, hide = true)]
    pub no_linger: bool,
}

impl SlurmFlags {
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

    pub(crate) fn site(&self) -> Site {
        Site {
            bin_dir: self.slurm_bin_dir.clone(),
            lease_seconds: self.lease.as_secs(),
            linger: !self.no_linger,
        }
    }
}

#[derive(Debug, Clone, Args)]
pub struct TlsFlags {
    /// A certificate for admission, instead of our own. It is reloaded, and a `ca.crt` beside it becomes the `caBundle`.
    #[arg(long, value_name = "FILE", requires = "tls_key_file_path")]
    pub tls_cert_file_path: Option<PathBuf>,
    /// That certificate's key.
    #[arg(long, value_name = "FILE", requires = "tls_cert_file_path")]
    pub tls_key_file_path: Option<PathBuf>,
}

/// One account on one or more login hosts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destinations {
    pub user: String,
    pub hosts: Vec<(String, Option<u16>)>,
}

impl FromStr for Destinations {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "use USER@HOST, such as k8s@login.example.org, and add more hosts with commas";
        let (user, _) = text
            .split(',')
            .next()
            .and_then(|first| first.trim().rsplit_once('@'))
            .ok_or(FORM)?;
        let host = |entry: &str| match entry.trim().rsplit_once('@') {
            Some((other, _)) if other != user => Err("use the same user on every host"),
            Some((_, host)) => host_and_port(host).ok_or(FORM),
            None => host_and_port(entry.trim()).ok_or(FORM),
        };
        let hosts = text.split(',').map(host).collect::<Result<_, _>>()?;
        is_name(user)
            .then(|| Self {
                user: user.to_owned(),
                hosts,
            })
            .ok_or(FORM)
    }
}

fn host_and_port(text: &str) -> Option<(String, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if text.parse::<Ipv6Addr>().is_err() && !text.ends_with(']') => {
            (host, Some(port.parse().ok()?))
        }
        _ => (text, None),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    (is_name(host) || host.parse::<Ipv6Addr>().is_ok()).then(|| (host.to_owned(), port))
}

/// `:8080` or `HOST:8080`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listen {
    /// None is every address, of both families.
    pub host: Option<String>,
    pub port: u16,
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(|port| Self { host: None, port }),
            None => host_and_port(text).and_then(|(host, port)| {
                Some(Self {
                    host: Some(host),
                    port: port?,
                })
            }),
        };
        parsed.ok_or("use :PORT or HOST:PORT")
    }
}

/// A duration, or 0 for none.
pub fn limit(text: &str) -> Result<Duration, &'static str> {
    common::units::duration::parse(text).ok_or("use a time such as 90s, 30m or 2h, or 0 for no limit")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    common::units::duration::parse(text)
        .filter(|time| time.as_secs() >= 3)
        .ok_or("use 3s or more, such as 90s or 5m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_login_host_may_have_its_own_port() {
        let settings =
            common::flags::parse::<SlurmFlags>(&["--webhook-ssh-destination=k8s@a, k8s@b:2200,[::1]:23,::2"]).unwrap();
        let endpoints: Vec<_> = settings.endpoints().iter().map(ToString::to_string).collect();
        assert_eq!(endpoints, ["a", "[b]:2200", "[::1]:23", "::2"]);
    }
}
