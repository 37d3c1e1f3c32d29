//! Reads the groups in parentheses that end a node's line: its slice, its estimates and its counts.

use serde_json::{Number, Value};

use super::object::PlanObject;

/// Reads a number as JSON has it. A template has `$1` in a number's place, and that gives `None`.
pub fn number(text: &str) -> Option<Value> {
    match text.parse::<i64>() {
        Ok(whole) => Some(whole.into()),
        Err(_) => Number::from_f64(text.parse().ok()?).map(Value::Number),
    }
}

pub fn set_number(object: &mut PlanObject, name: &str, text: &str) {
    if let Some(number) = number(text) {
        object.set(name, number);
    }
}

/// The value of `name=` among a group's words, or an empty string.
fn value_of<'a>(group: &'a str, name: &str) -> &'a str {
    group.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
}

/// Sets two numbers from a range such as `0.00..1.50`.
fn set_range(object: &mut PlanObject, [first_name, last_name]: [&str; 2], range: &str) {
    if let Some((first, last)) = range.split_once("..") {
        set_number(object, first_name, first);
        set_number(object, last_name, last);
    }
}

/// Sets the agent's own counts. `Actual Rows` is a mean for each loop, as in EXPLAIN, and `Rows So Far` is the sum.
fn set_live_counts(object: &mut PlanObject, rows: &str, loops: &str) -> Option<()> {
    let all_rows = rows.parse::<f64>().ok()? * loops.parse::<f64>().ok()?;
    set_number(object, "Actual Rows", rows);
    set_number(object, "Actual Loops", loops);
    set_number(object, "Rows So Far", &format!("{all_rows:.0}"));
    Some(())
}

/// Reads the text inside one pair of parentheses. Returns `None` if it is a part of the node's title.
fn read_group(group: &str) -> Option<PlanObject> {
    let mut object = PlanObject::default();
    if group.starts_with("cost=") {
        set_range(&mut object, ["Startup Cost", "Total Cost"], value_of(group, "cost"));
        set_number(&mut object, "Plan Rows", value_of(group, "rows"));
        set_number(&mut object, "Plan Width", value_of(group, "width"));
    } else if group.starts_with("actual ") {
        set_range(&mut object, ["Actual Startup Time", "Actual Total Time"], value_of(group, "time"));
        set_number(&mut object, "Actual Rows", value_of(group, "rows"));
        set_number(&mut object, "Actual Loops", value_of(group, "loops"));
    } else if group == "never executed" {
        object.set("Actual Rows", 0);
        object.set("Actual Loops", 0);
    } else if group.starts_with("so far ") || group.starts_with("when last read ") {
        set_live_counts(&mut object, value_of(group, "rows"), value_of(group, "loops"))?;
    } else if group == "no rows yet" || group == "no rows when last read" {
        set_live_counts(&mut object, "0", "0")?;
    } else {
        let label = group.strip_prefix("slice")?;
        let (slice, segments) = label.split_once("; segments: ").unwrap_or((label, ""));
        object.set("Slice", number(slice)?);
        set_number(&mut object, "Segments", segments);
    }
    Some(object)
}

/// Moves the groups at the end of a line into `figures`, and returns the rest of the line.
pub fn split_off<'a>(line: &'a str, figures: &mut PlanObject) -> &'a str {
    let mut rest = line;
    let mut groups = Vec::new();
    while let Some((before, group)) = rest.strip_suffix(')').and_then(|open| open.rsplit_once(" ("))
        && let Some(group) = read_group(group)
    {
        groups.push(group);
        rest = before.trim_end();
    }
    for group in groups.into_iter().rev() {
        figures.extend(group);
    }
    rest
}
