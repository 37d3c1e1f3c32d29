//! The columns that name a group.

use yagpcc_present::Cell;

/// What the rows of a table are grouped by, as `--by` has it.
#[derive(Clone, Copy)]
pub struct GroupColumns<'a>(pub &'a [String]);

fn is_shape(dimension: &str) -> bool {
    dimension.trim().eq_ignore_ascii_case("shape")
}

impl GroupColumns<'_> {
    pub fn has_shape(self) -> bool {
        self.0.iter().any(|dimension| is_shape(dimension))
    }

    /// A shape's id and template come last, since a template takes whatever width is left.
    pub fn header(self) -> Vec<String> {
        let name = |dimension: &String| {
            let dimension = dimension.trim();
            match dimension.split_once(':') {
                Some((_, key)) => format!("tag:{key}"),
                None => dimension.to_lowercase(),
            }
        };
        let mut header: Vec<_> = self.0.iter().filter(|dimension| !is_shape(dimension)).map(name).collect();
        if self.has_shape() {
            header.extend(["query_id".into(), "query".into()]);
        }
        header
    }

    /// The cells under [`Self::header`].
    pub fn cells(self, query_id: u64, values: &[String]) -> Vec<Cell> {
        let (shapes, labels): (Vec<_>, Vec<_>) =
            self.0.iter().zip(values).partition(|(dimension, _)| is_shape(dimension));
        let label = |(_, value): (_, &String)| {
            let cell = if self.0.len() == 1 { Cell::elastic(value) } else { Cell::text(value) };
            if value.is_empty() { Cell { readable: "(none)".into(), ..cell } } else { cell }
        };
        let mut cells: Vec<_> = labels.into_iter().map(label).collect();
        for (_, template) in shapes {
            cells.extend([Cell::text(query_id.to_string()), Cell::elastic(template)]);
        }
        cells
    }
}
