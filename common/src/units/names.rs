//! Which texts are valid names, in Slurm and in Kubernetes.

/// Whether the text can be a name in Slurm, with no meaning to any of its option parsers.
pub fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with('-')
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-+@".contains(&byte))
}

/// Whether pods could run under this login name. Slurm's commands take digits alone for a UID.
pub fn is_login_name(text: &str) -> bool {
    text.len() <= 64
        && is_word(text, |c| c.is_ascii_alphanumeric() || c == '_', ".-@")
        && !text.contains("..")
        && !text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the text can name an account, a QOS, a partition, a reservation, a licence or a workload key. Slurm takes
/// nearly any text for those. With `=` a name could pass for another field in what `scontrol` prints, and `a,b`
/// or `a; b` is a list.
pub fn is_record_name(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && !text.starts_with('-')
        && !text.contains(|c: char| c.is_control() || c == '=' || c == ',')
        && !text.contains("; ")
}

pub fn is_label_value(text: &str) -> bool {
    text.len() <= 63 && (text.is_empty() || is_word(text, |c| c.is_ascii_alphanumeric(), "-_."))
}

pub fn is_label_key(text: &str) -> bool {
    let is_domain = |prefix: &str| prefix.len() <= 253 && prefix.split('.').all(is_dns_word);
    let (prefix, name) = text
        .split_once('/')
        .map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_domain) && !name.is_empty() && is_label_value(name)
}

pub fn is_namespace(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

fn is_dns_word(text: &str) -> bool {
    is_word(text, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-")
}

fn is_word(text: &str, is_plain: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.chars().all(|c| is_plain(c) || inner.contains(c))
}
