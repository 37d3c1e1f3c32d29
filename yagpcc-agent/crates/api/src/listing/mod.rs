//! `GetGPSessions` and `GetGPQueries`: filter, sort, page, select.

use std::cmp::Ordering;

use prost::Message;
use tonic::Status;
use yagpcc_proto::{GetGpSessionsReq, GetGpSessionsResponse, RunningQueryType, SortOrder};
use yagpcc_store::Session;

use crate::{
    MAX_REPLY_BYTES, PageKey,
    errors::known,
    fields::{Field, Value, select},
    filter::Filter,
    page_token::Walk,
    rows::View,
};

const DEFAULT_PAGE_SIZE: usize = 100;
/// Leaves room for the token of a walk over 100,000 sessions.
const MAX_ROW_BYTES: usize = MAX_REPLY_BYTES - (512 << 10);
/// Twice the number of fields that there are.
const MAX_FIELDS: usize = 512;

/// A request that has been checked.
pub struct Listing {
    /// Each with whether it is descending.
    sort: Vec<(Field, bool)>,
    selected: Vec<Field>,
    filter: Filter,
    page_size: usize,
    only_running: bool,
    show_system: bool,
    pub innermost: bool,
    token: String,
    /// The request without its paging, which a token is tied to.
    identity: Vec<u8>,
}

impl Listing {
    pub fn new(mut request: GetGpSessionsReq) -> Result<Self, Status> {
        if request.field.len() > MAX_FIELDS {
            return Err(Status::invalid_argument(format!("a request can name at most {MAX_FIELDS} fields")));
        }
        let (mut sort, mut selected) = (Vec::new(), Vec::new());
        for entry in &request.field {
            let field = Field::from_wire(entry.field_name)?;
            match known(entry.order, "SortOrder")? {
                SortOrder::Unspecified => selected.push(field),
                order => sort.push((field, order == SortOrder::SortDesc)),
            }
        }
        let page_size = match usize::try_from(std::mem::take(&mut request.page_size)) {
            Ok(0) => DEFAULT_PAGE_SIZE,
            Ok(size) => size,
            Err(_) => {
                return Err(Status::invalid_argument("page_size is negative; use 0 for the default of 100"));
            }
        };
        Ok(Self {
            sort,
            selected,
            filter: Filter::new(&request.filter)?,
            page_size,
            only_running: request.hide_empty_queries,
            show_system: request.show_system,
            innermost: known::<RunningQueryType>(request.show_query_type, "RunningQueryType")?
                == RunningQueryType::RqtLast,
            token: std::mem::take(&mut request.page_token),
            identity: request.encode_to_vec(),
        })
    }

    fn is_listed(&self, session: &Session, hidden_users: &[String]) -> bool {
        if self.only_running {
            return !session.stack.is_empty() && !session.is_own();
        }
        self.show_system || !session.is_system(hidden_users)
    }

    /// By the sort fields, of which the first is at hand, and then by key.
    fn compare<'a>(&self, view: &View<'a>, a: &(Value, &'a Session), b: &(Value, &'a Session)) -> Ordering {
        let orders = self.sort.iter().enumerate().map(|(index, (field, descending))| {
            let order =
                if index == 0 { a.0.cmp(&b.0) } else { field.value(view, a.1).cmp(&field.value(view, b.1)) };
            if *descending { order.reverse() } else { order }
        });
        orders.into_iter().find(|order| order.is_ne()).unwrap_or_else(|| a.1.key.cmp(&b.1.key))
    }

    pub fn page(
        &self,
        view: &View,
        hidden_users: &[String],
        key: &PageKey,
    ) -> Result<GetGpSessionsResponse, Status> {
        let first_page = self.token.is_empty();
        let mut walk = if first_page {
            Walk { began: view.now, returned: Vec::new() }
        } else {
            key.redeem(&self.token, &self.identity, view.now)?
        };
        let is_due = |session: &Session| {
            first_page
                || (session.first_seen <= walk.began
                    && if self.sort.is_empty() {
                        Some(&session.key) > walk.returned.last()
                    } else {
                        walk.returned.binary_search(&session.key).is_err()
                    })
        };
        let mut due: Vec<_> = view
            .store
            .sessions()
            .filter(|session| {
                self.is_listed(session, hidden_users) && is_due(session) && self.filter.accepts(view, session)
            })
            .map(|session| {
                (self.sort.first().map_or(Value::Number(0), |(field, _)| field.value(view, session)), session)
            })
            .collect();

        // Only the page itself needs sorting.
        let size = self.page_size.min(due.len());
        if size < due.len() {
            due.select_nth_unstable_by(size, |a, b| self.compare(view, a, b));
        }
        due[..size].sort_unstable_by(|a, b| self.compare(view, a, b));

        let (mut reply, mut bytes) = (GetGpSessionsResponse::default(), 0);
        for (_, session) in &due[..size] {
            let whole = view.session(session);
            let row = if self.selected.is_empty() { whole } else { select(&self.selected, &whole) };
            bytes += prost::encoding::message::encoded_len(1, &row);
            if bytes > MAX_ROW_BYTES && !reply.sessions_state.is_empty() {
                break;
            }
            reply.sessions_state.push(row);
            walk.returned.push(session.key);
        }
        if reply.sessions_state.len() < due.len() {
            walk.returned.sort_unstable();
            if self.sort.is_empty() {
                walk.returned.drain(..walk.returned.len() - 1);
            }
            reply.next_page_token = key.issue(&walk, &self.identity, view.now);
        }
        Ok(reply)
    }
}

#[cfg(test)]
mod tests;
