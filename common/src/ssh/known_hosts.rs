//! `known_hosts` as OpenSSH reads it: wildcards, hashed names, several keys a host, authorities and revocations.

use ring::hmac;
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::ssh_key::known_hosts::{Entry, HostPatterns, Marker};
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey};
use wildmatch::WildMatch;

use super::{Endpoint, Error};

#[derive(Debug, Clone, Default)]
pub struct KnownHosts(Vec<Entry>);

impl KnownHosts {
    /// Like OpenSSH, it skips a line that it cannot read.
    pub fn parse(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim);
        let entries = lines.filter(|line| !line.starts_with('#'));
        Self(entries.filter_map(|line| line.parse().ok()).collect())
    }

    /// The entries for one host.
    pub fn of(&self, endpoint: &Endpoint) -> Self {
        let name = endpoint.to_string().to_ascii_lowercase();
        Self(
            self.0
                .iter()
                .filter(|entry| names(entry.host_patterns(), &name))
                .cloned()
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn keys(&self, marker: Option<Marker>) -> impl Iterator<Item = &PublicKey> {
        self.0
            .iter()
            .filter(move |entry| entry.marker() == marker.as_ref())
            .map(Entry::public_key)
    }

    fn lists(&self, marker: Option<Marker>, key: &KeyData) -> bool {
        self.keys(marker).any(|listed| listed.key_data() == key)
    }

    pub(super) fn has_authority(&self) -> bool {
        self.keys(Some(Marker::CertAuthority)).next().is_some()
    }

    pub(super) fn has_key_for(&self, algorithm: &Algorithm) -> bool {
        let is_rsa = |algorithm: &Algorithm| matches!(algorithm, Algorithm::Rsa { .. });
        self.keys(None)
            .any(|key| key.algorithm() == *algorithm || (is_rsa(&key.algorithm()) && is_rsa(algorithm)))
    }

    pub(super) fn check_key(&self, endpoint: &Endpoint, key: &KeyData) -> Result<(), Error> {
        if self.lists(None, key) && !self.lists(Some(Marker::Revoked), key) {
            return Ok(());
        }
        let endpoint = endpoint.clone();
        Err(if self.is_empty() {
            Error::UnknownHost {
                line: format!("{endpoint} {}", PublicKey::from(key.clone()).to_openssh()?),
                endpoint,
            }
        } else {
            Error::HostKeyChanged {
                endpoint,
                fingerprint: key.fingerprint(HashAlg::Sha256).to_string(),
            }
        })
    }

    pub(super) fn check_certificate(&self, endpoint: &Endpoint, certificate: &Certificate) -> Result<(), Error> {
        let authorities: Vec<_> = self
            .keys(Some(Marker::CertAuthority))
            .map(|key| key.fingerprint(HashAlg::Sha256))
            .collect();
        let host = endpoint.host.to_ascii_lowercase();
        let revoked = |key| self.lists(Some(Marker::Revoked), key);
        let vouched = certificate.cert_type() == CertType::Host
            && certificate
                .validate_at(crate::now().unsigned_abs(), &authorities)
                .is_ok()
            && certificate.critical_options().is_empty()
            && certificate
                .valid_principals()
                .iter()
                .any(|principal| WildMatch::new(principal).matches(&host))
            && !revoked(certificate.signature_key())
            && !revoked(certificate.public_key());
        if vouched {
            Ok(())
        } else {
            self.check_key(endpoint, certificate.public_key())
        }
    }
}

fn names(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::Patterns(patterns) => {
            let matches = |pattern: &str| WildMatch::new(&pattern.to_ascii_lowercase()).matches(name);
            patterns.iter().any(|pattern| matches(pattern))
                && !patterns
                    .iter()
                    .filter_map(|pattern| pattern.strip_prefix('!'))
                    .any(matches)
        }
        HostPatterns::HashedName { salt, hash } => hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt),
            name.as_bytes(),
            hash,
        )
        .is_ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ssh::generate_key;

    fn verdict(file: &str, host: &str, port: u16) -> &'static str {
        let [key, other] = [(); 2].map(|()| generate_key().unwrap().public_key().clone());
        let file = file
            .replace("KEY", &key.to_openssh().unwrap())
            .replace("OTHER", &other.to_openssh().unwrap());
        let endpoint = Endpoint {
            host: host.into(),
            port,
        };
        match KnownHosts::parse(&file)
            .of(&endpoint)
            .check_key(&endpoint, key.key_data())
        {
            Ok(()) => "trusted",
            Err(Error::UnknownHost { .. }) => "unknown",
            Err(_) => "changed",
        }
    }

    #[test]
    fn entries_mean_what_they_mean_to_openssh() {
        let cases = [
            ("head KEY", "trusted"),
            ("\u{feff}HEAD,other KEY\r\n", "trusted"),
            ("junk\nhead OTHER\n\thead\tKEY", "trusted"),
            ("h* KEY", "trusted"),
            ("h*,!head KEY", "unknown"),
            ("#head KEY", "unknown"),
            ("[head]:2222 KEY", "unknown"),
            ("head OTHER", "changed"),
            ("head KEY\n@revoked * KEY", "changed"),
            ("@cert-authority head KEY", "changed"),
        ];
        for (file, expected) in cases {
            assert_eq!(verdict(file, "head", 22), expected, "{file}");
        }
        assert_eq!(verdict("[head]:2222 KEY", "head", 2222), "trusted");
    }
}
