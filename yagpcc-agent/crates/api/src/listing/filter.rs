//! A listing's filters. A session must have one of the given values of every kind that is given.

use std::collections::BTreeMap;

use foldhash::HashSet;
use tonic::Status;
use yagpcc_proto::{SessionFilter, SessionFilterEnum as FilterKind};
use yagpcc_store::{LiveSession, SessionSummary, Store};

use crate::requests::enum_value;

#[derive(Default)]
struct WantedValues {
    /// The [`SessionSummary::hash`] of each text.
    hashes: HashSet<u64>,
    numbers: HashSet<i64>,
}

impl WantedValues {
    fn has_text(&self, text: &str) -> bool {
        self.hashes.contains(&SessionSummary::hash(text))
    }
}

pub struct SessionFilters(Vec<(FilterKind, WantedValues)>);

/// The server's name for a state, from any of upstream's for it.
fn state_name(given: &str) -> String {
    let given = given.to_lowercase();
    match given.strip_prefix("session_status_") {
        Some("idle_transaction" | "idle_in_transaction") => "idle in transaction".into(),
        Some("idle_transaction_aborted" | "idle_in_transaction_aborted") => {
            "idle in transaction (aborted)".into()
        }
        Some(name) => name.into(),
        None => given,
    }
}

impl SessionFilters {
    pub fn new(entries: &[SessionFilter]) -> Result<Self, Status> {
        let mut by_kind = BTreeMap::<_, WantedValues>::new();
        for entry in entries {
            let kind: FilterKind = enum_value(entry.field_name, "SessionFilterEnum")?;
            let wanted = by_kind.entry(kind).or_default();
            match kind {
                FilterKind::Unspecified => {
                    return Err(Status::invalid_argument("a filter has no field_name"));
                }
                FilterKind::SessionFilterSessId | FilterKind::SessionFilterTmId => {
                    let not_a_number =
                        |_| Status::invalid_argument(format!("{} takes a whole number", kind.as_str_name()));
                    wanted.numbers.insert(entry.value.trim().parse().map_err(not_a_number)?)
                }
                FilterKind::SessionFilterState => {
                    wanted.hashes.insert(SessionSummary::hash(&state_name(&entry.value)))
                }
                _ => wanted.hashes.insert(SessionSummary::hash(&entry.value)),
            };
        }
        Ok(Self(by_kind.into_iter().collect()))
    }

    /// Whether a session passes them all. `hostname` is this host's, which every session is on.
    #[inline]
    pub fn accept(&self, store: &Store, hostname: &str, session: &LiveSession) -> bool {
        let summary = &session.summary;
        let row = || session.activity.as_deref();
        self.0.iter().all(|(kind, wanted)| match kind {
            FilterKind::Unspecified => false,
            FilterKind::SessionFilterHost => {
                wanted.has_text(hostname)
                    || store.executor_hosts(session.key).any(|host| wanted.has_text(host))
            }
            FilterKind::SessionFilterUser => wanted.hashes.contains(&summary.user),
            FilterKind::SessionFilterDatabase => wanted.hashes.contains(&summary.database),
            FilterKind::SessionFilterApplicationName => wanted.hashes.contains(&summary.application),
            FilterKind::SessionFilterClientHostname => {
                wanted.has_text(row().map_or("", |row| &row.client_hostname))
            }
            FilterKind::SessionFilterState => wanted.hashes.contains(&session.state_hash()),
            FilterKind::SessionFilterRsgname => {
                wanted.has_text(row().map_or("", |row| &row.login.owner.resource_group))
            }
            FilterKind::SessionFilterSessId => wanted.numbers.contains(&session.key.id.into()),
            FilterKind::SessionFilterTmId => {
                wanted.numbers.contains(&0) || wanted.numbers.contains(&session.key.epoch.into())
            }
        })
    }
}
