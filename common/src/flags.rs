//! Reading a group of flags by itself.

use clap::{Args, Command, FromArgMatches};

/// From these words alone, with no environment. The last of a flag's values counts.
pub fn parse<T: Args + FromArgMatches>(flags: &[&str]) -> Result<T, clap::Error> {
    let command = T::augment_args(Command::new(crate::api::NAME)).args_override_self(true);
    T::from_arg_matches(&command.no_binary_name(true).try_get_matches_from(flags)?)
}
