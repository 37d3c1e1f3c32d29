//! Summaries that a few disturbed windows cannot move.

use std::fmt;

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

/// The mean of some fractions, with its 95% interval. It is shown as a percentage.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    /// How far the interval reaches to either side.
    pub reach: f64,
}

impl Estimate {
    /// The plain mean, with Student's interval.
    pub fn mean(values: &[f64]) -> Self {
        Self::without_extremes(values, 0)
    }

    /// The mean without the highest and the lowest tenth, with an interval from the winsorized variance.
    pub fn trimmed_mean(values: &[f64]) -> Self {
        Self::without_extremes(values, values.len() / 10)
    }

    fn without_extremes(values: &[f64], cut: usize) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let kept = &sorted[cut..sorted.len() - cut];
        let [lowest, .., highest] = *kept else { return Self { mean: mean(kept), reach: f64::INFINITY } };
        // The values that were cut still count towards the spread, as if they were the nearest that was kept.
        let clamped: Vec<_> = sorted.iter().map(|value| value.max(lowest).min(highest)).collect();
        let centre = mean(&clamped);
        let squares: f64 = clamped.iter().map(|value| (value - centre).powi(2)).sum();
        let degrees = kept.len() - 1;
        let error = (squares / (kept.len() * degrees) as f64).sqrt();
        Self { mean: mean(kept), reach: student_quantile(degrees) * error }
    }

    /// Moves the mean and its interval by `amount`.
    pub fn plus(self, amount: f64) -> Self {
        Self { mean: self.mean + amount, ..self }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mean = self.mean * 100.0;
        let reach = self.reach * 100.0;
        write!(formatter, "{mean:.2}% ({:.2} to {:.2})", mean - reach, mean + reach)
    }
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The 97.5th percentile of Student's distribution. From four degrees of freedom on, it is Fisher's series.
fn student_quantile(degrees: usize) -> f64 {
    match degrees {
        1 => 12.706,
        2 => 4.303,
        3 => 3.182,
        _ => {
            let terms = [1.96, 2.372, 2.823, 2.556, 1.59];
            terms.iter().rev().fold(0.0, |sum, term| sum / degrees as f64 + term)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_has_students_interval() {
        // The standard error is 0.00707, and the tables give 2.776 for four degrees of freedom.
        assert_eq!(Estimate::mean(&[0.01, 0.02, 0.03, 0.04, 0.05]).to_string(), "3.00% (1.04 to 4.96)");
    }

    #[test]
    fn a_trimmed_mean_ignores_how_far_out_an_outlier_is() {
        let with = |outlier| {
            let values: Vec<_> = (1..10).map(|rank| f64::from(rank) / 100.0).chain([outlier]).collect();
            Estimate::trimmed_mean(&values).to_string()
        };
        // The standard error is 0.010897, and the tables give 2.365 for seven degrees of freedom.
        assert_eq!(with(0.1), "5.50% (2.92 to 8.08)");
        assert_eq!(with(9.0), with(0.1));
    }

    #[test]
    fn the_interval_is_the_textbook_one() {
        // For 100 values it runs from the 40th to the 61st.
        let fractions: Vec<_> = (1..=100).rev().map(|rank| f64::from(rank) / 100.0).collect();
        assert_eq!(percent_with_interval(&fractions), "50.0% (40.0 to 61.0)");
    }
}
