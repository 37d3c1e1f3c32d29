//! Holds `docs/configuration.md` to the options that the code declares.

use std::collections::BTreeSet;

use clap::{Arg, ArgAction, Args, Command};

use super::file::serve_command;
use crate::options::DoctorOptions;

const REFERENCE: &str = include_str!("../../../docs/configuration.md");

/// A row of one of the tables of options.
struct DocumentedOption {
    /// The first cell without its backticks, such as `--state-dir DIR`.
    usage: String,
    /// The second cell without its backticks.
    default: String,
}

fn documented_options() -> Vec<DocumentedOption> {
    let rows = REFERENCE.lines().filter(|line| line.starts_with("| `--"));
    rows.map(|row| {
        let cells: Vec<_> = row.split('|').map(|cell| cell.trim().replace('`', "")).collect();
        DocumentedOption { usage: cells[1].clone(), default: cells[2].clone() }
    })
    .collect()
}

fn is_switch(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::SetTrue)
}

fn usage(option: &Arg) -> String {
    let flag = option.get_long().unwrap();
    if is_switch(option) {
        format!("--{flag}")
    } else {
        format!("--{flag} {}", option.get_value_names().unwrap()[0])
    }
}

/// The default that an option's help gives in words, because it is worked out when the agent starts.
fn default_in_help(option: &Arg) -> Option<String> {
    let help = option.get_help()?.to_string();
    let (_, bracket) = help.split_once("[default")?;
    let (_, words) = bracket.split_once(": ")?;
    Some(words.trim_end_matches(']').into())
}

#[test]
fn the_reference_has_one_row_for_each_option_and_no_other() {
    let mut documented: Vec<_> = documented_options().into_iter().map(|row| row.usage).collect();
    let mut declared: Vec<_> = serve_command().get_arguments().map(usage).collect();
    documented.sort();
    declared.sort();
    assert_eq!(documented, declared);
}

#[test]
fn the_reference_gives_each_options_default() {
    let rows = documented_options();
    for option in serve_command().get_arguments() {
        let usage = usage(option);
        let documented = &rows.iter().find(|row| row.usage == usage).unwrap().default;
        if let [value] = option.get_default_values() {
            assert_eq!(documented, value.to_str().unwrap(), "{usage}");
        } else if let Some(words) = default_in_help(option) {
            assert!(documented.contains(&words), "{usage}: {documented:?} lacks {words:?}");
        } else {
            assert_eq!(documented, if is_switch(option) { "off" } else { "none" }, "{usage}");
        }
    }
}

#[test]
fn each_variable_is_named_by_the_references_rule() {
    for option in serve_command().get_arguments() {
        let expected = format!("YAGPCC_{}", option.get_long().unwrap().replace('-', "_").to_uppercase());
        assert_eq!(option.get_env().unwrap(), &*expected);
    }
}

#[test]
fn the_reference_lists_the_options_of_doctor() {
    let (_, section) = REFERENCE.split_once("## Options of `doctor`\n\n").unwrap();
    let paragraph = section.split("\n\n").next().unwrap();
    let documented: BTreeSet<_> = paragraph.split('`').filter_map(|word| word.strip_prefix("--")).collect();
    let doctor = DoctorOptions::augment_args(Command::new("doctor"));
    assert_eq!(documented, doctor.get_arguments().filter_map(Arg::get_long).collect());
}
