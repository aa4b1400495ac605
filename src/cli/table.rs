//! Aligned columns.

use super::text;

/// Each cell is made safe for a terminal.
pub fn render<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| text::one_line(&cell))).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut table = String::new();
    for row in rows {
        for (cell, width) in row.iter().zip(widths) {
            table.push_str(cell);
            table.extend(std::iter::repeat_n(' ', width - cell.chars().count() + 2));
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    table
}

pub fn with_heading<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    render([heading.map(String::from)].into_iter().chain(rows))
}

/// A dash keeps the columns countable for `awk`.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_a_cell_stays_on_its_line() {
        let rows = [["é".into(), "a\nb".into()], ["long".into(), String::new()]];
        assert_eq!(with_heading(["A", "B"], rows), "A     B\né     a\\nb\nlong\n");
    }
}
