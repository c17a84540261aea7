//! A user of the login host, and whether pods may run as that user.

use super::{field, number};

/// Where `/etc/login.defs` does not say.
const DEFAULT_UID_MIN: u32 = 1000;
/// `nobody` and the invalid id, in 16 and in 32 bits.
const RESERVED_UIDS: [u32; 4] = [65_534, 65_535, u32::MAX - 1, u32::MAX];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    /// As the host spells it.
    name: String,
    uid: u32,
    site_uid: u32,
    uid_min: u32,
}

impl Account {
    /// Reads the answer of `describe_user`. Nothing if the host has no such user.
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self {
            name: field(text, "Name")?.to_owned(),
            uid: number(text, "Uid")?,
            site_uid: number(text, "SiteUid")?,
            uid_min: number(text, "UidMin").unwrap_or(DEFAULT_UID_MIN),
        })
    }

    /// Why no pod may run under the name `asked`, in words that follow it.
    pub fn objection(&self, asked: &str, slurm_uid: Option<u32>) -> Option<String> {
        match self.uid {
            uid if uid < self.uid_min.max(1) || RESERVED_UIDS.contains(&uid) => {
                Some(format!("is a system account, with UID {uid}"))
            }
            uid if uid == self.site_uid => Some("is the site's account".to_owned()),
            uid if Some(uid) == slurm_uid => Some("is Slurm's own user".to_owned()),
            // A directory that ignores case, or has aliases, would give two users one account.
            _ => (self.name != asked).then(|| format!("is only another name for {}", self.name)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AdminLevel {
    /// Slurm has no record of the user, or hides it.
    Unknown,
    Ordinary,
    Raised(String),
}

impl AdminLevel {
    /// Reads `scontrol show assoc_mgr`. Slurm keeps names in lower case by default.
    pub fn parse(text: &str, user: &str) -> Self {
        let is_users = |line: &&str| {
            let name = field(line, "UserName").and_then(|name| name.split('(').next());
            name.is_some_and(|name| name.eq_ignore_ascii_case(user))
        };
        let level = text
            .lines()
            .find(is_users)
            .and_then(|line| line.rsplit_once("AdminLevel="));
        match level.map(|(_, level)| level.trim()) {
            None => Self::Unknown,
            Some("None" | "Not Set") => Self::Ordinary,
            Some(level) => Self::Raised(level.to_ascii_lowercase()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_ordinary_user_under_their_own_name_passes() {
        let objection = |text: &str| {
            Account::parse(text)
                .unwrap()
                .objection("bob", Some(2000))
                .unwrap_or_default()
        };
        for (text, expected) in [
            ("Uid=1002 SiteUid=1000 Name=bob", ""),
            ("Uid=600 SiteUid=1000 Name=bob\nUidMin=500", ""),
            ("Uid=600 SiteUid=1000 Name=bob", "is a system account, with UID 600"),
            (
                "Uid=0 SiteUid=1000 Name=bob\nUidMin=0",
                "is a system account, with UID 0",
            ),
            ("Uid=65534 SiteUid=1000 Name=bob", "is a system account, with UID 65534"),
            ("Uid=1000 SiteUid=1000 Name=bob", "is the site's account"),
            ("Uid=2000 SiteUid=1000 Name=bob", "is Slurm's own user"),
            ("Uid=1002 SiteUid=1000 Name=Bob", "is only another name for Bob"),
        ] {
            assert_eq!(objection(text), expected, "{text}");
        }
        assert_eq!(Account::parse(""), None);
    }

    #[test]
    fn a_level_is_read_from_the_users_own_line() {
        let text = "User Records\n\nUserName=bob(1002) DefAccount=a b DefWckey=(null) AdminLevel=Operator\n\
                    UserName=bo(1003) DefAccount=lab DefWckey=(null) AdminLevel=None";
        assert_eq!(
            ["Bob", "bo", "b"].map(|user| AdminLevel::parse(text, user)),
            [
                AdminLevel::Raised("operator".into()),
                AdminLevel::Ordinary,
                AdminLevel::Unknown
            ]
        );
    }
}
