//! Paging by an offset, as upstream's calls about hosts and processes do it.

use prost::Message;
use tonic::Status;
use yagpcc_wire::fit_in_reply;

const DEFAULT_PAGE_SIZE: usize = 50;

/// The rows that a request asks for.
#[derive(Clone, Copy, Debug)]
pub struct OffsetPage {
    offset: usize,
    size: usize,
}

impl OffsetPage {
    pub fn new(page_size: i64, page_token: &str) -> Result<Self, Status> {
        let size = match usize::try_from(page_size) {
            Ok(0) => DEFAULT_PAGE_SIZE,
            Ok(size) => size,
            Err(_) => {
                return Err(Status::invalid_argument("page_size is negative; use 0 for the default of 50"));
            }
        };
        let offset = if page_token.is_empty() { Ok(0) } else { page_token.parse() };
        let offset = offset.map_err(|_| {
            Status::invalid_argument(
                "page_token is not a number of rows; use the last reply's next_page_token",
            )
        })?;
        Ok(Self { offset, size })
    }

    /// The part of `all` that is on the page.
    pub fn of<T>(self, all: &[T]) -> &[T] {
        let rest = all.get(self.offset..).unwrap_or_default();
        &rest[..rest.len().min(self.size)]
    }

    /// Returns those of the page's `rows` that fit in a reply, and the next page's token. All pages together
    /// have `total` rows.
    pub fn fit<M: Message>(self, rows: impl Iterator<Item = M>, total: usize) -> (Vec<M>, String) {
        let rows = fit_in_reply(rows).messages;
        // A row that no reply can hold is skipped, or the same token would come back for ever.
        let next = self.offset.saturating_add(rows.len().max(1));
        (rows, if next < total { next.to_string() } else { String::new() })
    }
}
