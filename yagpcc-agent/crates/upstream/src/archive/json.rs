//! The two styles of JSON in upstream's files, with only the fields that upstream has.

use std::sync::LazyLock;

use jiff::tz::TimeZone;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind, ReflectMessage};
use serde_json::{Map, Value};

/// Our own fields are numbered from here.
const FIRST_OWN_FIELD: u32 = 100;
/// The longest line that log shippers were set up for.
const MAX_LINE_BYTES: usize = 1 << 20;
const CUT_MARK: &str = "...[truncated]";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JsonStyle {
    /// Protobuf's own: names in lower camel case, defaults included, 64-bit integers as strings.
    Protobuf,
    /// Go's: names as declared, plain numbers, and no zeros.
    Go,
}

/// The fields of a message that upstream has, as an object.
fn fields(message: &DynamicMessage, style: JsonStyle) -> Map<String, Value> {
    let mut object = Map::new();
    for field in message.descriptor().fields().filter(|field| field.number() < FIRST_OWN_FIELD) {
        let name = match style {
            JsonStyle::Protobuf => field.json_name(),
            JsonStyle::Go if message.has_field(&field) => field.name(),
            JsonStyle::Go => continue,
        };
        object.insert(name.into(), field_value(message, &field, style));
    }
    object
}

fn field_value(message: &DynamicMessage, field: &FieldDescriptor, style: JsonStyle) -> Value {
    use prost_reflect::Value as Field;
    let wide = |number: Value| if style == JsonStyle::Go { number } else { number.to_string().into() };
    match (&*message.get_field(field), field.kind()) {
        (Field::Message(_), _) if !message.has_field(field) => Value::Null,
        (Field::Message(inner), _) => match inner.descriptor().full_name() {
            "google.protobuf.Timestamp" => serde_json::to_value(inner).unwrap_or_default(),
            _ => fields(inner, style).into(),
        },
        (&Field::EnumNumber(number), Kind::Enum(values)) => {
            values.get_value(number).map(|value| value.name().to_owned()).into()
        }
        (&Field::I64(number), _) => wide(number.into()),
        (&Field::U64(number), _) => wide(number.into()),
        (&Field::I32(number), _) => number.into(),
        (&Field::F64(number), _) => number.into(),
        (&Field::Bool(truth), _) => truth.into(),
        (other, _) => other.as_str().into(),
    }
}

/// Converts a message to an object. `name` is the message's own, in the package `yagpcc`.
pub fn object(name: &str, message: &impl prost::Message, style: JsonStyle) -> Map<String, Value> {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(yagpcc_proto::DESCRIPTORS).expect("we compiled them"));
    let descriptor = POOL.get_message_by_name(&format!("yagpcc.{name}")).expect("it is one of ours");
    fields(&DynamicMessage::decode(descriptor, &*message.encode_to_vec()).expect("we encoded it"), style)
}

/// Formats a time. `format` is as for `strftime`. `None` is null.
pub fn time(time: Option<prost_types::Timestamp>, zone: &TimeZone, format: &str) -> Value {
    let time = time.and_then(|time| jiff::Timestamp::new(time.seconds, time.nanos).ok());
    time.map(|time| time.to_zoned_datetime(zone.clone()).strftime(format).to_string()).into()
}

fn longest_text(value: &mut Value) -> Option<&mut String> {
    match value {
        Value::String(text) => Some(text),
        Value::Object(fields) => fields.values_mut().filter_map(longest_text).max_by_key(|text| text.len()),
        _ => None,
    }
}

/// Makes a line of an object, with its longest texts cut until it fits.
pub fn line(mut value: Value) -> String {
    loop {
        let line = value.to_string() + "\n";
        if line.len() <= MAX_LINE_BYTES {
            return line;
        }
        let Some(text) = longest_text(&mut value) else { return line };
        let excess = (line.len() - MAX_LINE_BYTES + CUT_MARK.len()).min(text.len() / 2);
        text.truncate(text.floor_char_boundary(text.len() - excess));
        text.push_str(CUT_MARK);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_style_has_its_names_and_numbers_and_none_of_our_fields() {
        let system_stat = Some(yagpcc_proto::SystemStat {
            read_bytes: 7,
            vm_peak_kb: 8,
            private_bytes: 9,
            ..Default::default()
        });
        let metrics = yagpcc_proto::GpMetrics { system_stat, ..Default::default() };
        let [go, protobuf] = [JsonStyle::Go, JsonStyle::Protobuf]
            .map(|style| Value::from(object("GPMetrics", &metrics, style)));
        assert_eq!(go, json!({"systemStat": {"read_bytes": 7, "VmPeakKb": 8}}));
        let system = protobuf["systemStat"].as_object().unwrap();
        assert_eq!(
            (&system["readBytes"], &system["VmPeakKb"], &system["rss"], system.len()),
            (&json!("7"), &json!("8"), &json!("0"), 14)
        );
        assert_eq!((protobuf.get("spill"), protobuf.get("times")), (Some(&Value::Null), None));
    }

    #[test]
    fn a_long_line_is_cut_in_its_texts() {
        let line = line(
            json!({"id": "7", "info": {"text": "é\n".repeat(MAX_LINE_BYTES), "plan": "\u{1}".repeat(MAX_LINE_BYTES)}}),
        );
        let read: Value = serde_json::from_str(&line).unwrap();
        assert!(line.len() <= MAX_LINE_BYTES && line.len() > MAX_LINE_BYTES / 2 && line.lines().count() == 1);
        assert!(read["id"] == "7" && read["info"]["text"].as_str().unwrap().ends_with(CUT_MARK));
    }
}
