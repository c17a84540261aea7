//! Which GPUs a job holds. Slurm grants a device file or a MIG device, and tells only its own index for that. The
//! container runtime numbers GPUs in another way, so the index is never passed on.

pub mod driver;
mod numbering;
mod probe;

pub use numbering::Numbering;
pub use probe::{Probe, Unidentified};

/// Whether a runtime could take it for a GPU's or a MIG device's UUID, and for nothing more.
pub fn is_uuid(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-/".contains(&byte);
    (name.starts_with("GPU-") || is_mig(name)) && name.bytes().all(is_plain)
}

pub fn is_mig(name: &str) -> bool {
    name.starts_with("MIG-")
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests;
