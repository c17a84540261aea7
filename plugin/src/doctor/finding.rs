//! The result of one check.

use std::fmt;

use common::text::one_line;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    /// Nothing is known, and the finding says why.
    Skip,
    Warn,
    Fail,
}

/// What a check found. A warning or a failure cannot be made without its fix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub outcome: Verdict,
    pub message: String,
    pub fix: Option<String>,
}

impl Finding {
    fn new(outcome: Verdict, message: impl Into<String>, fix: Option<String>) -> Self {
        let message = message.into();
        Self { outcome, message, fix }
    }

    pub fn pass(message: impl Into<String>) -> Self {
        Self::new(Verdict::Pass, message, None)
    }

    pub fn skip(why: impl fmt::Display) -> Self {
        Self::new(Verdict::Skip, format!("not checked: {why}"), None)
    }

    pub fn warn(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Verdict::Warn, message, Some(fix.into()))
    }

    pub fn fail(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Verdict::Fail, message, Some(fix.into()))
    }

    /// The worst of them. Those that are equally bad are joined.
    pub fn worst(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings.into_iter().reduce(|mut worst, next| {
            if next.outcome > worst.outcome {
                return next;
            }
            if next.outcome == worst.outcome && !worst.message.contains(&next.message) {
                worst.message = format!("{}; {}", worst.message, next.message);
                if let (Some(fix), Some(other)) = (&mut worst.fix, next.fix)
                    && !fix.contains(&other)
                {
                    fix.extend(["\n", &other]);
                }
            }
            worst
        })
    }
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub check: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { outcome, message, fix } = &self.finding;
        let outcome = match outcome {
            Verdict::Pass => "ok".to_owned(),
            _ => format!("{outcome:?}").to_uppercase(),
        };
        writeln!(f, "{outcome:6}{:15}{}", self.check, one_line(message))?;
        // Not `one_line`, which would cut a key short.
        for (number, line) in fix.iter().flat_map(|fix| fix.lines()).enumerate() {
            let label = if number == 0 { "fix: " } else { "" };
            writeln!(f, "{label:>21}{}", line.replace(char::is_control, " "))?;
        }
        Ok(())
    }
}

/// `a, b, c and 4 more`.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MOST: usize = 5;
    let names: Vec<_> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
    match names.split_at_checked(MOST) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// The first two numbers of `v1.30.2-eks` or `24.11.5`.
pub fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
