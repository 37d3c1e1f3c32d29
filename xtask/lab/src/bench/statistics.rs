//! Summaries that a few disturbed windows cannot move.

/// The value that this share of the values is at or below.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 50)
}

/// The median of some fractions as a percentage, with its 95% interval. The interval runs between
/// the values about √n ranks to either side, which assumes nothing of their distribution.
pub fn percent_with_interval(fractions: &[f64]) -> String {
    let mut sorted = fractions.to_vec();
    sorted.sort_by(f64::total_cmp);
    let middle = sorted.len() / 2;
    let reach = sorted.len().isqrt();
    let at = |rank: usize| {
        sorted.get(rank.min(sorted.len().saturating_sub(1))).map_or(f64::NAN, |value| value * 100.0)
    };
    format!(
        "{:.1}% ({:.1} to {:.1})",
        median(fractions) * 100.0,
        at(middle.saturating_sub(reach + 1)),
        at(middle + reach)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_the_textbook_one() {
        // For 100 values it runs from the 40th to the 61st.
        let fractions: Vec<_> = (1..=100).rev().map(|rank| f64::from(rank) / 100.0).collect();
        assert_eq!(percent_with_interval(&fractions), "50.0% (40.0 to 61.0)");
    }
}
