//! Chooses one page of sessions, and makes the reply of it.

use std::cmp::Ordering;

use prost::Message;
use tonic::Status;
use yagpcc_model::{AgentIdentity, SessionDetails, StackEnd, Timestamp};
use yagpcc_proto::{GetGpSessionsReq, GetGpSessionsResponse, RunningQueryType, SortOrder};
use yagpcc_store::{LiveSession, SharedStore, Store};
use yagpcc_wire::{MAX_REPLY_BYTES, session_state};

use super::{
    fields::{ListedField, SortContext, SortValue, select},
    filter::SessionFilters,
    page_token::{PageKey, Walk},
};
use crate::requests::enum_value;

const DEFAULT_PAGE_SIZE: usize = 100;
/// Leaves room for the token of a walk over 100,000 sessions.
const MAX_ROW_BYTES: usize = MAX_REPLY_BYTES - (512 << 10);
/// Twice the number of fields that there are.
const MAX_FIELDS: usize = 512;

struct SortKey {
    field: ListedField,
    is_descending: bool,
}

/// Which sessions a listing has before its filters.
#[derive(Clone, Copy)]
enum Population {
    Running,
    Clients,
    All,
}

/// A session that belongs on this page or a later one.
struct Candidate<'a> {
    /// The value of the first sort key, which decides most comparisons.
    first_value: SortValue<'a>,
    session: &'a LiveSession,
}

/// What is copied out of the store for one page.
struct ChosenPage {
    sessions: Vec<SessionDetails>,
    /// How many sessions are left, this page's included.
    remaining: usize,
}

/// A request that has been checked.
pub struct Listing {
    sort: Vec<SortKey>,
    selected: Vec<ListedField>,
    filters: SessionFilters,
    population: Population,
    shown_end: StackEnd,
    page_size: usize,
    token: String,
    /// The request without its paging, which a token is tied to.
    encoded_request: Vec<u8>,
}

impl Listing {
    pub fn new(mut request: GetGpSessionsReq) -> Result<Self, Status> {
        if request.field.len() > MAX_FIELDS {
            return Err(Status::invalid_argument(format!("a request can name at most {MAX_FIELDS} fields")));
        }
        let mut sort = Vec::new();
        let mut selected = Vec::new();
        for entry in &request.field {
            let field = ListedField::from_wire(entry.field_name)?;
            match enum_value(entry.order, "SortOrder")? {
                SortOrder::Unspecified => selected.push(field),
                order => sort.push(SortKey { field, is_descending: order == SortOrder::SortDesc }),
            }
        }
        let page_size = match usize::try_from(std::mem::take(&mut request.page_size)) {
            Ok(0) => DEFAULT_PAGE_SIZE,
            Ok(size) => size,
            Err(_) => {
                return Err(Status::invalid_argument("page_size is negative; use 0 for the default of 100"));
            }
        };
        let filters = SessionFilters::new(&request.filter)?;
        let shown_end = match enum_value(request.show_query_type, "RunningQueryType")? {
            RunningQueryType::RqtLast => StackEnd::Innermost,
            _ => StackEnd::Outermost,
        };
        let population = match (request.hide_empty_queries, request.show_system) {
            (true, _) => Population::Running,
            (false, true) => Population::All,
            (false, false) => Population::Clients,
        };
        let token = std::mem::take(&mut request.page_token);
        let encoded_request = request.encode_to_vec();
        Ok(Self { sort, selected, filters, population, shown_end, page_size, token, encoded_request })
    }

    pub fn page(
        &self,
        store: &SharedStore,
        identity: &AgentIdentity,
        hidden_users: &[String],
        key: &PageKey,
    ) -> Result<GetGpSessionsResponse, Status> {
        let mut earlier_walk = None;
        if !self.token.is_empty() {
            earlier_walk = Some(key.redeem(&self.token, &self.encoded_request, Timestamp::now())?);
        }
        let store = store.read();
        let now = Timestamp::now();
        let chosen = self.choose(&store, earlier_walk.as_ref(), &identity.hostname, hidden_users, now);
        drop(store);

        let mut walk = earlier_walk.unwrap_or(Walk { began: now, returned: Vec::new() });
        let mut reply = GetGpSessionsResponse::default();
        let mut bytes = 0;
        for session in chosen.sessions {
            let session_key = session.key;
            let whole = session_state(session, identity, now);
            let row = if self.selected.is_empty() { whole } else { select(&self.selected, &whole) };
            bytes += prost::encoding::message::encoded_len(1, &row);
            if bytes > MAX_ROW_BYTES && !reply.sessions_state.is_empty() {
                break;
            }
            reply.sessions_state.push(row);
            walk.returned.push(session_key);
        }
        if reply.sessions_state.len() < chosen.remaining {
            walk.returned.sort_unstable();
            if self.sort.is_empty() {
                walk.returned.drain(..walk.returned.len() - 1);
            }
            reply.next_page_token = key.issue(&walk, &self.encoded_request, now);
        }
        Ok(reply)
    }

    /// Filters and sorts the sessions, and copies those of one page. This is all that needs the store's lock.
    fn choose(
        &self,
        store: &Store,
        walk: Option<&Walk>,
        hostname: &str,
        hidden_users: &[String],
        now: Timestamp,
    ) -> ChosenPage {
        let context = SortContext { hostname, end: self.shown_end };
        let first_value =
            |session| self.sort.first().map_or(SortValue::Number(0), |key| key.field.value(context, session));
        let mut candidates: Vec<_> = store
            .sessions()
            .filter(|session| {
                self.is_listed(session, hidden_users)
                    && walk.is_none_or(|walk| self.is_ahead(session, walk))
                    && self.filters.accept(store, hostname, session)
            })
            .map(|session| Candidate { first_value: first_value(session), session })
            .collect();

        // Only the page itself needs sorting.
        let remaining = candidates.len();
        if self.page_size < remaining {
            candidates.select_nth_unstable_by(self.page_size, |a, b| self.compare(context, a, b));
            candidates.truncate(self.page_size);
        }
        candidates.sort_unstable_by(|a, b| self.compare(context, a, b));
        let copy =
            |candidate: &Candidate| store.session_details(candidate.session, self.shown_end, hostname, now);
        ChosenPage { sessions: candidates.iter().map(copy).collect(), remaining }
    }

    fn is_listed(&self, session: &LiveSession, hidden_users: &[String]) -> bool {
        match self.population {
            Population::Running => !session.stack.is_empty() && !session.is_own(),
            Population::Clients => !session.is_system(hidden_users),
            Population::All => true,
        }
    }

    /// Whether a walk has yet to return a session.
    fn is_ahead(&self, session: &LiveSession, walk: &Walk) -> bool {
        if session.first_seen > walk.began {
            false
        } else if self.sort.is_empty() {
            Some(&session.key) > walk.returned.last()
        } else {
            walk.returned.binary_search(&session.key).is_err()
        }
    }

    /// Orders by the sort keys, and then by the sessions' own keys.
    fn compare<'a>(&self, context: SortContext<'a>, a: &Candidate<'a>, b: &Candidate<'a>) -> Ordering {
        for (index, key) in self.sort.iter().enumerate() {
            let order = if index == 0 {
                a.first_value.cmp(&b.first_value)
            } else {
                key.field.value(context, a.session).cmp(&key.field.value(context, b.session))
            };
            if order.is_ne() {
                return if key.is_descending { order.reverse() } else { order };
            }
        }
        a.session.key.cmp(&b.session.key)
    }
}
