//! The CURVE certificate that Flux's brokers share: an X25519 key pair, in ZeroMQ's text format.

use curve25519_dalek::MontgomeryPoint;
use ring::rand::{SystemRandom, generate};

pub fn generate_certificate(name: &str) -> anyhow::Result<String> {
    let secret = generate(&SystemRandom::new()).map_err(|_| anyhow::anyhow!("the system gave no random bytes"))?;
    Ok(certificate(name, secret.expose()))
}

fn certificate(name: &str, secret: [u8; 32]) -> String {
    let (public, secret) = (z85(&MontgomeryPoint::mul_base_clamped(secret).0), z85(&secret));
    format!("metadata\n    name = \"{name}\"\ncurve\n    public-key = \"{public}\"\n    secret-key = \"{secret}\"\n")
}

fn z85(bytes: &[u8]) -> String {
    const DIGITS: &[u8; 85] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";
    let words = bytes.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
    let digits = words.flat_map(|word| (0..5).rev().map(move |place| word / 85u32.pow(place) % 85));
    digits.map(|digit| char::from(DIGITS[digit as usize])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(hex: &str) -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    }

    #[test]
    fn z85_gives_its_specifications_example() {
        assert_eq!(z85(&bytes("864fd26fb559f75b")), "HelloWorld");
    }

    #[test]
    fn the_public_key_is_that_of_rfc_7748() {
        let secret = bytes("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a");
        let public = bytes("8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a");
        let text = certificate("sim", secret.try_into().unwrap());
        assert!(text.contains(&format!("public-key = \"{}\"", z85(&public))), "{text}");
    }
}
