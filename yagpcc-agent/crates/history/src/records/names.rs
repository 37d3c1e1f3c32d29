//! The words that stand for enums in the tables.

use yagpcc_model::{Generator, Level, StatementStatus};

const STATUSES: [(StatementStatus, &str); 4] = [
    (StatementStatus::Done, "done"),
    (StatementStatus::Failed, "error"),
    (StatementStatus::Canceled, "canceled"),
    (StatementStatus::Started, "running"),
];
const GENERATORS: [(Generator, &str); 3] =
    [(Generator::Planner, "planner"), (Generator::Optimizer, "optimizer"), (Generator::Fallback, "fallback")];

fn name_of<T: Copy + PartialEq>(names: &[(T, &'static str)], wanted: T) -> Option<&'static str> {
    names.iter().find(|(value, _)| *value == wanted).map(|(_, name)| *name)
}

fn value_of<T: Copy>(names: &[(T, &str)], wanted: &str) -> Option<T> {
    names.iter().find(|(_, name)| *name == wanted).map(|(value, _)| *value)
}

/// The word for a status. Every status of a statement that has not ended is `running`.
pub fn status_name(status: StatementStatus) -> &'static str {
    name_of(&STATUSES, status).unwrap_or("running")
}

pub fn parse_status(name: &str) -> StatementStatus {
    value_of(&STATUSES, name).unwrap_or(StatementStatus::Done)
}

pub fn generator_name(generator: Generator) -> Option<&'static str> {
    name_of(&GENERATORS, generator)
}

pub fn parse_generator(name: &str) -> Option<Generator> {
    value_of(&GENERATORS, name)
}

pub fn parse_level(name: &str) -> Level {
    Level::ALL.into_iter().find(|level| level.name() == name).unwrap_or_default()
}
