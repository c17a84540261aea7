//! Tables, JSON and YAML, as kubectl prints them.

use std::io::Write;

use clap::ValueEnum;
use common::Epoch;
use common::text::one_line;
use serde::Serialize;

/// An empty cell would shift the columns for `awk`.
const NOTHING: &str = "-";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Data {
    Json,
    Yaml,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Listing {
    Wide,
    Json,
    Yaml,
}

impl Listing {
    pub fn data(self) -> Option<Data> {
        match self {
            Self::Wide => None,
            Self::Json => Some(Data::Json),
            Self::Yaml => Some(Data::Yaml),
        }
    }
}

impl Data {
    pub fn print(self, value: &impl Serialize) -> anyhow::Result<()> {
        print(&match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Yaml => serde_saphyr::to_string(&serde_json::to_value(value)?)?,
        })
    }

    pub fn print_items(self, items: &[impl Serialize]) -> anyhow::Result<()> {
        self.print(&serde_json::json!({ "items": items }))
    }
}

/// Stdout takes no more.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the output: {0}")]
pub struct Closed(pub std::io::Error);

/// `print!` would panic on a closed pipe.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    Ok(stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .map_err(Closed)?)
}

pub fn note(line: &str) {
    writeln!(std::io::stderr(), "{line}").ok();
}

/// A row's cells, each with its column's head.
pub type Cells = Vec<(&'static str, String)>;

/// Its columns only grow, so that the rows of a watch stay under their heads.
#[derive(Debug, Default)]
pub struct Table {
    widths: Vec<usize>,
}

impl Table {
    /// The heads, if they are wanted, are those of the row `model`.
    pub fn print(&mut self, model: Option<&Cells>, rows: &[Cells]) -> anyhow::Result<()> {
        let head = model.map(|row| row.iter().map(|(head, _)| head.to_string()).collect());
        let cells = |row: &Cells| row.iter().map(|(_, cell)| cell.clone()).collect();
        print(&self.lay_out(head.into_iter().chain(rows.iter().map(cells))))
    }

    /// Cells may hold anyone's text, so none reaches the terminal with a control character.
    fn lay_out(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let cell = |text: String| match one_line(&text) {
            text if text.is_empty() => NOTHING.to_owned(),
            text => text,
        };
        let rows: Vec<Vec<_>> = rows
            .into_iter()
            .map(|row| row.into_iter().map(cell).collect())
            .collect();
        for row in &rows {
            self.widths.resize(self.widths.len().max(row.len()), 0);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        let line = |row: &Vec<String>| {
            let cells = row
                .iter()
                .zip(&self.widths)
                .map(|(cell, width)| format!("{cell:width$}   "));
            cells.collect::<String>().trim_end().to_owned() + "\n"
        };
        rows.iter().map(line).collect()
    }
}

/// `45s`, `3m20s`, `5h2m`, `12d`: the two largest units.
pub fn span(seconds: Epoch) -> String {
    let seconds = u64::try_from(seconds).unwrap_or(0);
    let precision = match seconds {
        0..3600 => 1,
        3600..86_400 => 60,
        _ => 3600,
    };
    common::units::duration::display(std::time::Duration::from_secs(seconds - seconds % precision))
}

pub fn epoch(timestamp: &str) -> Option<Epoch> {
    timestamp.parse().ok().map(jiff::Timestamp::as_second)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_rows_keep_the_columns_and_no_cell_moves_the_cursor() {
        let (mut table, row) = (Table::default(), |cells: [&str; 2]| cells.map(String::from).to_vec());
        assert_eq!(
            table.lay_out([row(["NAME", "JOB"]), row(["long-name", ""])]),
            "NAME        JOB\nlong-name   -\n"
        );
        assert_eq!(table.lay_out([row(["a\x1b[2J", "7\n8"])]), "a [2J       7 8\n");
    }

    #[test]
    fn a_span_keeps_two_units() {
        assert_eq!([-5, 200, 3725, 90_061].map(span), ["0s", "3m20s", "1h2m", "1d1h"]);
    }
}
