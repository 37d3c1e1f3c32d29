//! Flattens the API's messages into rows, by following each column's name through their descriptors.

use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, MessageDescriptor, Value};
use yagpcc_model::Metric;
use yagpcc_present::{Cell, MarkedMetrics, text::csv_text};
use yagpcc_proto::{DataQuality, QueryStat, SessionState, TotalQueryData};

static DESCRIPTORS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(yagpcc_proto::DESCRIPTORS).expect("we compiled them"));

/// Makes `systemStat` and `system_stat` the same.
fn folded(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// Where one column's values are.
struct ColumnSource {
    path: Vec<FieldDescriptor>,
    /// The metric that it holds, if it holds one.
    metric: Option<Metric>,
    /// Whether it covers a whole session, and not one statement.
    is_of_session: bool,
}

impl ColumnSource {
    fn new(message: &MessageDescriptor, column: &str) -> Self {
        let mut path: Vec<FieldDescriptor> = Vec::new();
        for name in column.split('.') {
            let parent = path.last().and_then(|field| field.kind().as_message().cloned());
            let parent = parent.as_ref().unwrap_or(message);
            let field = parent.fields().find(|field| folded(field.name()) == folded(name));
            path.push(field.expect("every column is a field, as a test checks"));
        }
        let within_metrics = column.split_once("_metrics.").map_or("", |(_, rest)| rest);
        let name = within_metrics.trim_start_matches("system_stat.").trim_start_matches("instrumentation.");
        let name = folded(name);
        Self {
            path,
            metric: Metric::ALL.iter().copied().find(|metric| folded(metric.name()) == name),
            is_of_session: column.starts_with("total_metrics.") || column.starts_with("last_metrics."),
        }
    }

    /// The column's cell for one message. It is empty if the field is absent, or was not measured.
    fn cell(&self, message: &DynamicMessage, quality: Option<&DataQuality>) -> Cell {
        let Some((field, parents)) = self.path.split_last() else { return Cell::default() };
        let mut parent = message;
        for step in parents {
            let inner = parent.fields().find(|(present, _)| present == step);
            let Some(inner) = inner.and_then(|(_, value)| value.as_message()) else { return Cell::default() };
            parent = inner;
        }
        let is_missing = |metric| MarkedMetrics::is_missing(metric, quality, self.is_of_session);
        if !parent.has_field(field) && (field.supports_presence() || self.metric.is_some_and(is_missing)) {
            return Cell::default();
        }
        format_value(&parent.get_field(field), field)
    }
}

fn format_time(time: &DynamicMessage) -> Option<String> {
    let time: prost_types::Timestamp = time.transcode_to().ok()?;
    Some(format!("{:.9}", jiff::Timestamp::new(time.seconds, time.nanos).ok()?))
}

fn format_value(value: &Value, field: &FieldDescriptor) -> Cell {
    match value {
        Value::Bool(truth) => Cell::text(truth.to_string()),
        Value::I32(number) => Cell::count(number),
        Value::I64(number) => Cell::count(number),
        Value::U64(number) => Cell::count(number),
        Value::F64(number) => Cell::count(number),
        &Value::EnumNumber(number) => {
            let named = field.kind().as_enum().and_then(|values| values.get_value(number));
            named.map_or_else(|| Cell::count(number), |value| Cell::text(value.name()))
        }
        Value::Message(time) => Cell::text(format_time(time).unwrap_or_default()),
        Value::List(names) => {
            Cell::text(names.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" "))
        }
        other => Cell::text(other.as_str().unwrap_or_default()),
    }
}

/// One reply of a CSV route.
pub struct CsvTable {
    pub header: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
    /// Empty unless there is a further page.
    pub next_page_token: String,
}

impl CsvTable {
    pub fn new(header: &[&str], rows: Vec<Vec<Cell>>) -> Self {
        Self {
            header: header.iter().map(|&name| name.into()).collect(),
            rows,
            next_page_token: String::new(),
        }
    }

    fn of_messages<M: Message>(
        header: Vec<String>,
        type_name: &str,
        messages: &[M],
        quality_of: fn(&M) -> Option<&DataQuality>,
    ) -> Self {
        let descriptor = DESCRIPTORS.get_message_by_name(type_name).expect("it is one of ours");
        let sources: Vec<_> = header.iter().map(|column| ColumnSource::new(&descriptor, column)).collect();
        let row = |message: &M| {
            let mut dynamic = DynamicMessage::new(descriptor.clone());
            dynamic.transcode_from(message).expect("it has that type");
            sources.iter().map(|source| source.cell(&dynamic, quality_of(message))).collect()
        };
        Self { rows: messages.iter().map(row).collect(), header, next_page_token: String::new() }
    }

    pub fn of_sessions(header: Vec<String>, sessions: &[SessionState]) -> Self {
        Self::of_messages(header, "yagpcc.SessionState", sessions, |session| session.data_quality.as_ref())
    }

    pub fn of_query(header: Vec<String>, query_stat: Option<QueryStat>) -> Self {
        let data = [TotalQueryData { query_stat, segment_query_metrics: Vec::new() }];
        Self::of_messages(header, "yagpcc.TotalQueryData", &data, |data| {
            data.query_stat.as_ref()?.data_quality.as_ref()
        })
    }

    pub fn to_bytes(&self) -> csv::Result<Vec<u8>> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(&self.header)?;
        for row in &self.rows {
            writer.write_record(row.iter().map(csv_text))?;
        }
        writer.into_inner().map_err(|error| error.into_error().into())
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::Metrics;

    use super::{super::columns, *};

    #[test]
    fn every_column_has_a_field_and_every_figure_a_metric() {
        for (type_name, header, count, figures) in [
            ("yagpcc.SessionState", columns::session(false), 175, 3 * 42),
            ("yagpcc.TotalQueryData", columns::query(false), 73, 42),
        ] {
            let descriptor = DESCRIPTORS.get_message_by_name(type_name).unwrap();
            let metrics = header.iter().filter_map(|column| ColumnSource::new(&descriptor, column).metric);
            assert_eq!((header.len(), metrics.count()), (count, figures));
        }
        assert_eq!(CsvTable::of_query(columns::query(true), None).rows[0].len(), 78);
    }

    #[test]
    fn only_what_was_not_measured_is_empty() {
        let zeros = Some(yagpcc_wire::to_wire(&Metrics::default()));
        let missing = vec!["ntuples".into(), "total_metrics.rchar".into()];
        let session = SessionState {
            time: Some(prost_types::Timestamp { seconds: 86_400, nanos: 5000 }),
            total_metrics: zeros,
            query_metrics: zeros,
            data_quality: Some(DataQuality { missing, ..DataQuality::default() }),
            ..SessionState::default()
        };
        let table = CsvTable::of_sessions(columns::session(true), &[session]);
        for (column, expected) in [
            ("time", "1970-01-02T00:00:00.000005000Z"),
            ("session_info.pid", ""),
            ("running_query_status", "QUERY_STATUS_UNSPECIFIED"),
            ("query_metrics.instrumentation.ntuples", ""),
            ("query_metrics.system_stat.rchar", "0"),
            ("total_metrics.system_stat.rchar", ""),
            ("data_quality.missing", "ntuples total_metrics.rchar"),
        ] {
            let index = table.header.iter().position(|name| name == column).unwrap();
            assert_eq!(table.rows[0][index].exact, expected, "{column}");
        }
    }
}
