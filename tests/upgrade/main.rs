//! From earlier commits to the checkout. `run.sh` gives each test an empty lab.
#![cfg(test)]

mod stored;
mod version;
mod work;
