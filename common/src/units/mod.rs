//! Parsers of the small values that Slurm and Kubernetes write as text.

pub mod duration;
mod gres;
pub mod hostlist;
mod names;
pub mod quantity;
pub mod signal;

pub use gres::{Gres, is_type};
pub use names::{is_label_key, is_label_value, is_login_name, is_name, is_namespace, is_record_name};
