//! Parses what our scripts print. Each line of ours has a prefix, so banners and other output are ignored.

use crate::text::one_line;

const PREFIX: &str = "@ksi ";
/// Far above the largest answer, the nodes of a large cluster.
const LONGEST_ANSWER: usize = 64 << 20;

/// The output of one command that a script ran with `ask TAG COMMAND`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    pub tag: String,
    pub code: i32,
    /// Its stdout and stderr.
    pub text: String,
}

impl Answer {
    /// The output, or why the command failed.
    pub fn result(&self) -> Result<&str, String> {
        match self.code {
            0 => Ok(&self.text),
            127 => Err(format!(
                "{} (Slurm's commands are not on the PATH of a non-interactive login: set --slurm-bin-dir)",
                one_line(&self.text)
            )),
            code if self.text.trim().is_empty() => Err(format!("`{}` failed with status {code}", self.tag)),
            _ => Err(one_line(&self.text)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    Answer(Answer),
    /// A heartbeat has arrived.
    Beat,
    /// The tether is beside the keeper. A blind one cannot see the pod's processes.
    Attached {
        blind: bool,
    },
    /// Slurm signalled the job.
    Signalled,
    /// The batch script has had SIGTERM, or has exited.
    Ended,
    Detached,
}

/// Turns lines into messages.
#[derive(Debug, Default)]
pub struct Reader {
    text: String,
}

impl Reader {
    pub fn read(&mut self, line: &str) -> Option<Message> {
        match line.strip_prefix(PREFIX)? {
            "beat" => Some(Message::Beat),
            "attached" => Some(Message::Attached { blind: false }),
            "attached blind" => Some(Message::Attached { blind: true }),
            "signalled" => Some(Message::Signalled),
            "ended" => Some(Message::Ended),
            "detached" => Some(Message::Detached),
            other => self.read_answer(other).map(Message::Answer),
        }
    }

    fn read_answer(&mut self, line: &str) -> Option<Answer> {
        if let Some(output) = line.strip_prefix('|') {
            if self.text.len() < LONGEST_ANSWER {
                self.text.extend([output, "\n"]);
            }
            return None;
        }
        let (code, tag) = line.strip_prefix("exit ")?.split_once(' ')?;
        let text = std::mem::take(&mut self.text);
        // A list that lost rows would read as jobs that are gone.
        let code = if text.len() < LONGEST_ANSWER {
            code.parse().ok()?
        } else {
            1
        };
        Some(Answer {
            tag: tag.to_owned(),
            code,
            text,
        })
    }
}

/// The answers of a script that has run to its end.
#[derive(Debug, Default)]
pub struct Answers(pub Vec<Answer>);

impl Answers {
    pub fn parse(output: &str) -> Self {
        let mut reader = Reader::default();
        let answers = output
            .lines()
            .filter_map(|line| reader.read_answer(line.strip_prefix(PREFIX)?));
        Self(answers.collect())
    }

    pub fn find(&self, tag: &str) -> Option<&Answer> {
        self.0.iter().find(|answer| answer.tag == tag)
    }

    /// The output of the command with this tag, or why there is none.
    pub fn get(&self, tag: &str) -> Result<&str, String> {
        self.find(tag)
            .ok_or_else(|| format!("the login host gave no answer to `{tag}`"))?
            .result()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_ignored_and_output_cannot_pose_as_a_message() {
        let answers = Answers::parse("Welcome 42\nexit 0 a\n@ksi |@ksi exit 0 b\n@ksi exit 1 c\n");
        assert_eq!(
            answers.0,
            [Answer {
                tag: "c".into(),
                code: 1,
                text: "@ksi exit 0 b\n".into()
            }]
        );
        assert!(answers.get("a").is_err());
    }

    #[test]
    fn a_missing_command_names_the_setting() {
        let answers = Answers::parse("@ksi |sh: 1: sbatch: not found\n@ksi exit 127 sbatch\n");
        assert!(answers.get("sbatch").unwrap_err().contains("--slurm-bin-dir"));
    }
}
