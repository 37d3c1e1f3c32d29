//! Rules that watch statements and sessions, and the notifications of their hits.
//!
//! [`Rules`] is the handle. Whoever drives it calls [`Rules::review`] twice a second, carries out the [`Order`]s, and
//! reports on each with [`Rules::settle`]. Nothing here touches a server.
//!
//! - `definition` says what a rule is, and reads its parts from text.
//! - `survey` finds the sessions that meet a rule, by figures that are fresh and not too high.
//! - `engine` decides what each match leads to. `ledger` remembers that, so a rule acts once, also through a restart,
//!   and `limit` counts the actions of the last minute.
//! - `webhook` posts the hits from a thread of its own.
//! - `replay` tries rules on history, and `warnings` holds them against the running servers.

mod definition;
mod engine;
mod handle;
mod ledger;
mod limit;
mod replay;
mod state_file;
mod survey;
#[cfg(test)]
mod tests;
mod warnings;
mod webhook;

pub use definition::{Action, Condition, Rule, RuleSettings, Selector, nearest};
pub use engine::{Order, Refusal};
pub use handle::{HitCounts, Review, Rules, RulesStatus, RulesSurroundings};
pub use replay::{Replay, ReplayedHit, ReplayedRule, replay};
pub use survey::WantedReadings;
pub use warnings::warnings;
pub use webhook::{WebhookCounts, WebhookUrl};
