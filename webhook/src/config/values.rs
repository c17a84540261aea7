//! The values of flags that need more than `str::parse`.

use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::Duration;

use common::api::request::Mode;
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE};
use common::units::quantity::Quantity;
use common::units::{Gres, is_name};
use regex::Regex;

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

/// Regular expressions that match anywhere in a name, as the Go original's do.
#[derive(Debug, Clone, Default)]
pub struct Patterns(Vec<Regex>);

impl Patterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.is_match(name))
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(Regex::as_str)
    }
}

impl FromStr for Patterns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let patterns = text.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
        let compile = |pattern| Regex::new(pattern).map_err(|cause| format!("{cause}\nFor every namespace, use .*"));
        patterns.map(compile).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuResource {
    pub resource: String,
    pub gres: Gres,
    pub variable: String,
}

impl GpuResource {
    /// The value that shows a container no GPU.
    pub fn hidden(variable: &str) -> &'static str {
        if variable == AMD_VARIABLE { "none" } else { "void" }
    }
}

impl FromStr for GpuResource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "use RESOURCE=GRES[:TYPE][@VARIABLE], such as nvidia.com/mig-1g.5gb=gpu:1g.5gb";
        let (resource, rest) = text
            .trim()
            .split_once('=')
            .filter(|(resource, _)| resource.contains('/'))
            .ok_or(FORM)?;
        let usual = if resource.starts_with("amd.com/") {
            AMD_VARIABLE
        } else {
            NVIDIA_VARIABLE
        };
        let (gres, variable) = rest.split_once('@').unwrap_or((rest, usual));
        let gres = Gres::parse(&format!("{gres}:1"))
            .filter(|_| is_name(variable))
            .ok_or(FORM)?;
        Ok(Self {
            resource: resource.to_owned(),
            gres,
            variable: variable.to_owned(),
        })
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

pub fn mebibytes(text: &str) -> Result<u64, &'static str> {
    Quantity::parse_memory(text)
        .map(Quantity::mebibytes)
        .filter(|mib| *mib > 0)
        .ok_or("use a size such as 4Gi")
}

pub fn default_mode(text: &str) -> Result<Mode, &'static str> {
    text.parse()
        .ok()
        .filter(|mode| *mode != Mode::Manual)
        .ok_or("use auto or slurm")
}

/// A CDI name is `VENDOR/CLASS=DEVICE`, and the variable lists devices with commas.
pub fn device_prefix(text: &str) -> Result<String, &'static str> {
    let is_whole = text.contains('/') == text.contains('=');
    let is_one_word = !text.contains(|c: char| c == ',' || !c.is_ascii_graphic());
    (is_whole && is_one_word)
        .then(|| text.to_owned())
        .ok_or("use VENDOR/CLASS=, such as runtime.nvidia.com/gpu=")
}

pub fn installation(text: &str) -> Result<String, &'static str> {
    let plain = (1..=32).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    plain
        .then(|| text.to_owned())
        .ok_or("use up to 32 letters, digits and dashes")
}
