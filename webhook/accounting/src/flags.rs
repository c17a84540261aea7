//! The flags of accounting.

use std::time::Duration;

#[derive(Debug, Clone, clap::Args)]
#[group(id = "accounting-settings")]
pub struct AccountingFlags {
    /// Keeps Slurm's accounts and users as `Account` and `User` resources say.
    #[arg(long = "accounting", id = "accounting")]
    pub enabled: bool,
    /// The namespaces that may hold Accounts and Users, with commas; `*` stands for any text. By default our own.
    #[arg(long = "accounting-namespaces", value_name = "NAMES", value_delimiter = ',')]
    pub namespaces: Vec<String>,
    /// Allows a User an `adminLevel` above `None`.
    #[arg(long = "accounting-admin-levels", id = "accounting-admin-levels")]
    pub admin_levels: bool,
    /// The user that runs `sacctmgr`, a Slurm operator or administrator. By default the site's user.
    #[arg(long = "accounting-ssh-user", id = "accounting-ssh-user", value_name = "USER")]
    pub ssh_user: Option<String>,
    /// The time between checks for changes that were made with `sacctmgr`.
    #[arg(long = "accounting-interval", value_name = "TIME", default_value = "20s")]
    #[arg(value_parser = runtime::flags::duration)]
    pub interval: Duration,
}
