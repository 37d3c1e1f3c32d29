//! Resolves flags, environment variables, the configuration file and defaults into one [`Config`].
//!
//! An option takes its value from the first of these that has one:
//!
//! 1. its flag;
//! 2. its environment variable;
//! 3. its own key in the file;
//! 4. one of upstream's keys in the file;
//! 5. upstream's default, if the agent was started as upstream's is;
//! 6. its own default.
//!
//! clap knows the first two and the last. [`ConfigFile`] works out the three in between, and hands them
//! to clap in place of the options' own defaults. So a value goes through the same parser wherever it
//! came from. [`Config::new`] then checks the options against each other.
//!
//! The keys of rules are no options. They are only in the file, and SIGHUP has them read again.

mod diagnostics;
mod explicit;
mod file;
mod keys;
#[cfg(test)]
mod reference_tests;
mod resolver;
mod rules;
#[cfg(test)]
mod rules_tests;
#[cfg(test)]
mod tests;
mod upstream;
mod validated;
mod yaml;

pub use explicit::ExplicitValues;
pub use file::ConfigFile;
pub use rules::rules_to_test;
pub use upstream::DefaultsOf;
pub use validated::Config;
