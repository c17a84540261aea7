//! The checks of the login hosts. Shims may use any of them, so each must pass.

use common::api::inspection::{Checkup, Host, LoginFailure, SLURM_PROGRAMS};

use super::finding::Finding;

const NO_LOGIN: &str = "there is no login";

/// `judge` gives nothing for a host that did not get as far as its check.
fn each_host(checkup: &Checkup, judge: impl Fn(&Host) -> Option<Finding>) -> Finding {
    Finding::worst(checkup.hosts.iter().filter_map(judge)).unwrap_or_else(|| Finding::skip(NO_LOGIN))
}

pub fn ssh(checkup: &Checkup) -> Finding {
    let (user, public_key, ssh_secret) = (&checkup.user, &checkup.public_key, &checkup.ssh_secret);
    if let Some(why) = &checkup.key_trouble {
        let fix = format!("Put a private key with no passphrase in the Secret {ssh_secret}, as ssh-privatekey.");
        return Finding::fail(why, fix);
    }
    let has_spare = checkup.hosts.iter().any(|host| host.trouble.is_none());
    each_host(checkup, |Host { name, trouble, .. }| {
        Some(match trouble {
            Some(LoginFailure::Unreachable(cause)) => {
                let fix =
                    "Check --webhook-ssh-destination and its port, the host's sshd, and any firewall or NetworkPolicy.";
                let finding = if has_spare { Finding::warn } else { Finding::fail };
                finding(format!("cannot reach {name}: {cause}"), fix)
            }
            Some(LoginFailure::UnknownHost(_) | LoginFailure::HostKeyChanged(_)) => return None,
            Some(LoginFailure::KeyRefused) => Finding::fail(
                format!("{name} refuses the key for user {user}"),
                format!("Add this line to ~{user}/.ssh/authorized_keys, which only its owner may write:\n{public_key}"),
            ),
            Some(LoginFailure::NoShell(why)) => Finding::fail(
                format!("{user} logs in to {name} and cannot run commands: {why}"),
                format!("Give {user} a login shell, and its key no command= option."),
            ),
            Some(LoginFailure::CertificateRefused) | None => Finding::pass(format!("{user} logs in to {name}")),
        })
    })
}

pub fn host_key(checkup: &Checkup) -> Finding {
    let (secret, given) = (&checkup.ssh_secret, checkup.known_hosts_given);
    let known = if given { "in known_hosts" } else { "pinned on first use" };
    each_host(checkup, |Host { name, trouble, .. }| {
        Some(match trouble {
            Some(LoginFailure::Unreachable(_)) => return None,
            Some(LoginFailure::UnknownHost(line)) => Finding::fail(
                format!("the key of {name} is not {known}"),
                format!("If the site confirms it, add this line to known_hosts in the Secret {secret}:\n{line}"),
            ),
            Some(LoginFailure::HostKeyChanged(fingerprint)) => Finding::fail(
                format!("{name} shows {fingerprint}, which is revoked or is not the key {known}"),
                format!(
                    "Ask the site whether the key changed. If so, put the new key in known_hosts in the Secret {secret}."
                ),
            ),
            _ => Finding::pass(format!("{name} shows the key {known}")),
        })
    })
}

pub fn certificate(checkup: &Checkup) -> Finding {
    let Checkup { user, public_key, .. } = checkup;
    if !checkup.certificates_on {
        return Finding::skip("--ssh-certificates is false, so each namespace brings its own key");
    }
    each_host(checkup, |host @ Host { name, .. }| match &host.trouble {
        _ if let Some((fault, fix)) = &host.danger => Some(Finding::fail(fault, fix)),
        None => Some(Finding::pass(format!(
            "{name} takes the shims' certificates, and runs only their command"
        ))),
        Some(LoginFailure::CertificateRefused) => Some(Finding::fail(
            format!("{name} refuses the shims' certificates"),
            format!(
                "Restart the webhook with --enroll, or add this line to ~{user}/.ssh/authorized_keys:\n\
                 cert-authority,restrict {public_key}"
            ),
        )),
        Some(_) => None,
    })
}

pub fn path(checkup: &Checkup) -> Finding {
    each_host(checkup, |Host { name, missing, .. }| {
        let missing = missing.as_ref()?;
        let fix = if missing.iter().any(|program| SLURM_PROGRAMS.contains(&program.as_str())) {
            "Set --slurm-bin-dir to the directory that `command -v sbatch` shows in an interactive login."
        } else {
            "Install coreutils there."
        };
        Some(match missing.as_slice() {
            [] => Finding::pass(format!("{name} has Slurm's commands")),
            _ => Finding::fail(
                format!("a non-interactive login to {name} finds no {}", missing.join(", ")),
                fix,
            ),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Verdict::{self, *};

    fn outcomes(troubles: &[Option<LoginFailure>]) -> [Verdict; 3] {
        let host = |trouble: &Option<LoginFailure>| Host {
            trouble: trouble.clone(),
            ..Host::default()
        };
        let checkup = Checkup {
            hosts: troubles.iter().map(host).collect(),
            certificates_on: true,
            ..Checkup::default()
        };
        [ssh, host_key, certificate].map(|judge| judge(&checkup).outcome)
    }

    #[test]
    fn one_fault_fails_one_check_and_passes_none_that_it_hid() {
        for (trouble, expected) in [
            (LoginFailure::Unreachable(String::new()), [Fail, Skip, Skip]),
            (LoginFailure::UnknownHost(String::new()), [Skip, Fail, Skip]),
            (LoginFailure::HostKeyChanged(String::new()), [Skip, Fail, Skip]),
            (LoginFailure::KeyRefused, [Fail, Pass, Skip]),
            (LoginFailure::NoShell(String::new()), [Fail, Pass, Skip]),
            (LoginFailure::CertificateRefused, [Pass, Pass, Fail]),
        ] {
            assert_eq!(outcomes(&[Some(trouble)]), expected);
        }
    }

    #[test]
    fn a_spare_host_that_is_down_is_a_warning_and_one_that_is_wrong_a_failure() {
        assert_eq!(
            outcomes(&[None, Some(LoginFailure::Unreachable(String::new()))]),
            [Warn, Pass, Pass]
        );
        assert_eq!(
            outcomes(&[None, Some(LoginFailure::CertificateRefused)]),
            [Pass, Pass, Fail]
        );
    }

    #[test]
    fn a_host_that_made_a_certificate_a_shell_fails_even_while_it_is_down() {
        for trouble in [None, Some(LoginFailure::Unreachable(String::new()))] {
            let host = Host {
                trouble,
                danger: Some(("ForceCommand".into(), "Match".into())),
                ..Host::default()
            };
            let checkup = Checkup {
                hosts: vec![Host::default(), host],
                certificates_on: true,
                ..Checkup::default()
            };
            assert_eq!(certificate(&checkup), Finding::fail("ForceCommand", "Match"));
        }
    }

    #[test]
    fn a_long_key_is_printed_whole() {
        let (public_key, trouble) = ("k".repeat(2000), Some(LoginFailure::KeyRefused));
        let checkup = Checkup {
            hosts: vec![Host {
                trouble,
                ..Host::default()
            }],
            public_key,
            ..Checkup::default()
        };
        assert!(
            super::super::Check {
                check: "ssh",
                finding: ssh(&checkup)
            }
            .to_string()
            .contains(&checkup.public_key)
        );
    }
}
