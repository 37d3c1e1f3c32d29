//! Reads a CSV route's query string. Unlike a page's, it may repeat a name.

use std::str::FromStr;

use tonic::Status;
use yagpcc_proto::{
    GetGpSessionsReq, RunningQueryType, SessionField, SessionFieldWrapper, SessionFilter, SessionFilterEnum,
    SortOrder,
};

/// The names and values of a query string, without the empty values.
pub struct CsvParameters(Vec<(String, String)>);

/// Reads `FIELD`, `FIELD:ASC` or `FIELD:DESC`.
fn sort_key(text: &str) -> Result<SessionFieldWrapper, Status> {
    let (name, order) = text.split_once(':').unwrap_or((text, "ASC"));
    let field = SessionField::from_str_name(name);
    let order = SortOrder::from_str_name(&format!("SORT_{}", order.to_uppercase()));
    match (field, order) {
        (Some(field), Some(order @ (SortOrder::SortAsc | SortOrder::SortDesc))) => {
            Ok(SessionFieldWrapper { field_name: field.into(), order: order.into() })
        }
        _ => Err(Status::invalid_argument(
            "sort is a name of SessionField and perhaps :ASC or :DESC, as in TOTAL_RUNNINGTIMESECONDS:DESC",
        )),
    }
}

/// Reads `filter_KIND=value`.
fn filter(kind: &str, value: &str) -> Result<SessionFilter, Status> {
    let kind = SessionFilterEnum::from_str_name(&format!("SESSION_FILTER_{}", kind.to_uppercase()));
    let kind = kind.ok_or_else(|| {
        Status::invalid_argument(
            "filter_ goes on with host, user, database, application_name, client_hostname, state, rsgname, sess_id or tm_id",
        )
    })?;
    Ok(SessionFilter { field_name: kind.into(), value: value.into() })
}

impl CsvParameters {
    pub fn parse(query_string: &str) -> Self {
        let pairs = form_urlencoded::parse(query_string.as_bytes()).into_owned();
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// The first value of a parameter, or an empty string.
    pub fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(given, _)| given == name).map_or("", |(_, value)| value)
    }

    /// A number that must be given.
    pub fn required<T: FromStr>(&self, name: &str) -> Result<T, Status> {
        self.text(name).parse().map_err(|_| Status::invalid_argument(format!("{name} takes a whole number")))
    }

    /// A number that is 0 unless it is given.
    pub fn number<T: FromStr + Default>(&self, name: &str) -> Result<T, Status> {
        if self.text(name).is_empty() { Ok(T::default()) } else { self.required(name) }
    }

    pub fn flag(&self, name: &str) -> Result<bool, Status> {
        match &*self.text(name).to_lowercase() {
            "true" | "t" | "1" => Ok(true),
            "false" | "f" | "0" | "" => Ok(false),
            _ => Err(Status::invalid_argument(format!("{name} takes true or false"))),
        }
    }

    /// The sorting, the filters and the page, which both listings have.
    fn listing(&self) -> Result<GetGpSessionsReq, Status> {
        let mut request = GetGpSessionsReq {
            page_size: self.number("page_size")?,
            page_token: self.text("page_token").into(),
            ..GetGpSessionsReq::default()
        };
        for (name, value) in &self.0 {
            if name == "sort" {
                request.field.push(sort_key(value)?);
            } else if let Some(kind) = name.strip_prefix("filter_") {
                request.filter.push(filter(kind, value)?);
            }
        }
        // A token is good only for the same request, and the order of the filters means nothing.
        request.filter.sort_by(|a, b| (a.field_name, &a.value).cmp(&(b.field_name, &b.value)));
        Ok(request)
    }

    pub fn queries_request(&self) -> Result<GetGpSessionsReq, Status> {
        Ok(GetGpSessionsReq { hide_empty_queries: true, ..self.listing()? })
    }

    pub fn sessions_request(&self) -> Result<GetGpSessionsReq, Status> {
        let query_type = match self.text("show_query_type") {
            "" => RunningQueryType::RqtUnspecified,
            name => RunningQueryType::from_str_name(name)
                .ok_or_else(|| Status::invalid_argument("show_query_type takes RQT_TOP or RQT_LAST"))?,
        };
        Ok(GetGpSessionsReq {
            show_system: self.flag("show_system")?,
            hide_empty_queries: self.flag("hide_empty_queries")?,
            show_query_type: query_type.into(),
            ..self.listing()?
        })
    }
}
