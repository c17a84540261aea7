//! Our own authority and the serving certificate that it signs.

use std::time::Duration;

use anyhow::Context;
use common::Epoch;
use common::api::NAME;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::k8s::Entries;

pub const AUTHORITY: &str = "ca.crt";
pub const AUTHORITY_KEY: &str = "ca.key";
pub(crate) const CERTIFICATE: &str = "tls.crt";
pub(crate) const KEY: &str = "tls.key";
const RENEW_AT: &str = "renew-at";

const DAY: Epoch = 86_400;
/// A running pod carries the authority in its spec, which cannot change.
const AUTHORITY_LIFE: Epoch = 20 * 365 * DAY;
const CERTIFICATE_LIFE: Epoch = 90 * DAY;

pub(crate) fn is_current(entries: &Entries, now: Epoch) -> bool {
    let renew_at = entries.get(RENEW_AT).and_then(|time| time.trim().parse::<Epoch>().ok());
    [AUTHORITY, AUTHORITY_KEY, CERTIFICATE, KEY]
        .iter()
        .all(|name| entries.contains_key(*name))
        && renew_at.is_some_and(|time| now < time)
}

/// Makes whatever is missing or due.
pub(crate) fn renew(entries: &mut Entries, namespace: &str, now: Epoch) -> anyhow::Result<()> {
    if is_current(entries, now) {
        return Ok(());
    }
    let mut authority = parameters(&format!("{NAME} authority"), Vec::new(), now, AUTHORITY_LIFE)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority_key = match entries.get(AUTHORITY_KEY).filter(|_| entries.contains_key(AUTHORITY)) {
        Some(pem) => KeyPair::from_pem(pem).context("cannot read ca.key: remove it to have a new authority made")?,
        None => {
            let key = new_key()?;
            entries.insert(AUTHORITY.into(), authority.self_signed(&key)?.pem());
            entries.insert(AUTHORITY_KEY.into(), key.serialize_pem());
            key
        }
    };
    let mut serving = parameters(NAME, vec![format!("{NAME}.{namespace}.svc")], now, CERTIFICATE_LIFE)?;
    serving.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = new_key()?;
    entries.insert(
        CERTIFICATE.into(),
        serving.signed_by(&key, &Issuer::new(authority, authority_key))?.pem(),
    );
    entries.insert(KEY.into(), key.serialize_pem());
    entries.insert(RENEW_AT.into(), (now + CERTIFICATE_LIFE * 2 / 3).to_string());
    Ok(())
}

fn parameters(subject: &str, hosts: Vec<String>, now: Epoch, life: Epoch) -> anyhow::Result<CertificateParams> {
    let date = |time: Epoch| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(time.unsigned_abs());
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, subject);
    (parameters.not_before, parameters.not_after) = (date(now - DAY), date(now + life));
    Ok(parameters)
}

/// Not rcgen's default, P-384, which makes each shim's handshake several times as costly.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_certificate_is_renewed_in_good_time_under_the_same_authority() {
        let (mut entries, now) = (Entries::new(), common::now());
        renew(&mut entries, "ns", now).unwrap();
        let first = entries.clone();
        renew(&mut entries, "ns", now + 59 * DAY).unwrap();
        assert_eq!(entries, first);
        renew(&mut entries, "ns", now + 61 * DAY).unwrap();
        assert_ne!(entries[CERTIFICATE], first[CERTIFICATE]);
        assert_eq!(entries[AUTHORITY], first[AUTHORITY]);
    }
}
