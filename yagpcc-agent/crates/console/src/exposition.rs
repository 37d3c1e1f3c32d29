//! Families of metrics for one scrape. The figures are the API's, so nothing is registered or counted here.

use prometheus::{
    TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};

fn label((name, value): (&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}

/// The reply to one scrape, built a family at a time. Every name gains the prefix `yagpcc_`.
#[derive(Default)]
pub struct Exposition(Vec<MetricFamily>);

impl Exposition {
    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(format!("yagpcc_{name}"));
        family.set_help(format!("{help}."));
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.0.push(family);
    }

    /// Adds a family with any labels: a counter if its name ends in `_total`, and otherwise a gauge.
    pub fn labelled<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metric = |(values, number): ([&str; N], f64)| {
            let mut metric = Metric::from_label(labels.into_iter().zip(values).map(label).collect());
            if kind == MetricType::COUNTER {
                let mut counter = Counter::default();
                counter.set_value(number);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(number);
                metric.set_gauge(gauge);
            }
            metric
        };
        self.family(name, help, kind, samples.into_iter().map(metric).collect());
    }

    /// Adds a family of one sample, with no labels.
    pub fn single(&mut self, name: &str, help: &str, value: f64) {
        self.labelled(name, help, [], [([], value)]);
    }

    /// Adds a family with one label.
    pub fn by_label<'a>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        self.labelled(name, help, [label], samples.into_iter().map(|(value, number)| ([value], number)));
    }

    /// Adds a histogram. Each bucket is an upper bound, and how many values were no larger.
    pub fn histogram(
        &mut self,
        name: &str,
        help: &str,
        buckets: impl Iterator<Item = (f64, u64)>,
        count: u64,
        sum: f64,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.map(bucket).collect());
        histogram.set_sample_count(count);
        histogram.set_sample_sum(sum);
        let mut metric = Metric::default();
        metric.set_histogram(histogram);
        self.family(name, help, MetricType::HISTOGRAM, vec![metric]);
    }

    pub fn text(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0)
    }
}
