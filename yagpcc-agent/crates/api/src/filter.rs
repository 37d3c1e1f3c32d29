//! A listing's filters: any value of a type, and every type given.

use std::collections::BTreeMap;

use foldhash::HashSet;
use tonic::Status;
use yagpcc_proto::{SessionFilter, SessionFilterEnum as Kind};
use yagpcc_store::{Session, Summary};

use crate::{errors::known, rows::View};

#[derive(Default)]
struct Values {
    /// By [`Summary::hash`].
    texts: HashSet<u64>,
    numbers: HashSet<i64>,
}

pub struct Filter(Vec<(Kind, Values)>);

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

impl Filter {
    pub fn new(entries: &[SessionFilter]) -> Result<Self, Status> {
        let mut kinds = BTreeMap::<_, Values>::new();
        for entry in entries {
            let kind: Kind = known(entry.field_name, "SessionFilterEnum")?;
            let values = kinds.entry(kind).or_default();
            match kind {
                Kind::Unspecified => return Err(Status::invalid_argument("a filter has no field_name")),
                Kind::SessionFilterSessId | Kind::SessionFilterTmId => {
                    let not_a_number =
                        |_| Status::invalid_argument(format!("{} takes a whole number", kind.as_str_name()));
                    values.numbers.insert(entry.value.trim().parse().map_err(not_a_number)?)
                }
                Kind::SessionFilterState => values.texts.insert(Summary::hash(&state_name(&entry.value))),
                _ => values.texts.insert(Summary::hash(&entry.value)),
            };
        }
        Ok(Self(kinds.into_iter().collect()))
    }

    #[inline]
    pub fn accepts(&self, view: &View, session: &Session) -> bool {
        let (summary, row) = (&session.summary, || session.activity.as_deref());
        self.0.iter().all(|(kind, Values { texts, numbers })| match kind {
            Kind::Unspecified => false,
            Kind::SessionFilterHost => {
                view.hosts_of(session.key).any(|host| texts.contains(&Summary::hash(host)))
            }
            Kind::SessionFilterUser => texts.contains(&summary.user),
            Kind::SessionFilterDatabase => texts.contains(&summary.database),
            Kind::SessionFilterApplicationName => texts.contains(&summary.application),
            Kind::SessionFilterClientHostname => {
                texts.contains(&Summary::hash(row().map_or("", |row| &row.client_hostname)))
            }
            Kind::SessionFilterState => texts.contains(&session.state_hash()),
            Kind::SessionFilterRsgname => {
                texts.contains(&Summary::hash(row().map_or("", |row| &row.login.owner.resource_group)))
            }
            Kind::SessionFilterSessId => numbers.contains(&session.key.id.into()),
            Kind::SessionFilterTmId => numbers.contains(&0) || numbers.contains(&session.key.epoch.into()),
        })
    }
}
