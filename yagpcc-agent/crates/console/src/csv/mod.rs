//! The routes under `/csv/`, which give some of the API's replies as upstream's CSV files.

mod columns;
mod parameters;
mod table;

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use tonic::{Code, Request, Status};
use yagpcc_api::Api;
use yagpcc_present::Cell;
use yagpcc_proto::{
    GetGpExtensionsReq, GetGpQueryReq, GetGpSessionReq, GetGpSessionsReq, GetTotalSessionsReq, QueryKey,
    SessionKey, get_gp_info_server::GetGpInfo,
};

use self::{parameters::CsvParameters, table::CsvTable};

const NEXT_PAGE_HEADER: &str = "x-next-page-token";

async fn listing(
    api: &Api,
    request: GetGpSessionsReq,
    parameters: &CsvParameters,
) -> Result<CsvTable, Status> {
    let columns = columns::session(parameters.flag("data_quality")?);
    let page = api.get_gp_sessions(Request::new(request)).await?.into_inner();
    let table = CsvTable::of_sessions(columns, &page.sessions_state);
    Ok(CsvTable { next_page_token: page.next_page_token, ..table })
}

async fn session(api: &Api, parameters: &CsvParameters) -> Result<CsvTable, Status> {
    let columns = columns::session(parameters.flag("data_quality")?);
    let key = SessionKey { sess_id: parameters.required("sess_id")?, tm_id: parameters.number("tm_id")? };
    let reply = api.get_gp_session(Request::new(GetGpSessionReq { session_key: Some(key) })).await?;
    Ok(CsvTable::of_sessions(columns, reply.get_ref().sessions_state.as_slice()))
}

async fn query(api: &Api, parameters: &CsvParameters) -> Result<CsvTable, Status> {
    let columns = columns::query(parameters.flag("data_quality")?);
    let key = QueryKey {
        tmid: parameters.number("tmid")?,
        ssid: parameters.required("ssid")?,
        ccnt: parameters.required("ccnt")?,
    };
    let reply = api.get_gp_query(Request::new(GetGpQueryReq { query_key: Some(key) })).await?;
    Ok(CsvTable::of_query(columns, reply.into_inner().queries_data.and_then(|data| data.query_stat)))
}

async fn session_counts(api: &Api) -> Result<CsvTable, Status> {
    let reply = api.get_total_sessions_stat(Request::new(GetTotalSessionsReq {})).await?.into_inner();
    let rows =
        reply.sessions_stat.into_iter().map(|stat| vec![Cell::text(stat.state), Cell::count(stat.count)]);
    Ok(CsvTable::new(&["state", "count"], rows.collect()))
}

/// A row for each extension. A database with none, or one that could not be read, has a row without one.
async fn extensions(api: &Api, parameters: &CsvParameters) -> Result<CsvTable, Status> {
    let request = GetGpExtensionsReq { database_name: parameters.text("database_name").into() };
    let reply = api.get_gp_extensions(Request::new(request)).await?.into_inner();
    let mut rows = Vec::new();
    let mut add = |cells: [&str; 7]| rows.push(cells.map(Cell::text).into());
    for database in &reply.databases {
        if database.extensions.is_empty() {
            add([&database.database_name, "", "", "", "", "", &database.error]);
        }
        for extension in &database.extensions {
            let relocatable = if extension.relocatable { "true" } else { "false" };
            let yagpcc_proto::Extension { name, owner, namespace, version, .. } = extension;
            add([&database.database_name, name, owner, namespace, relocatable, version, ""]);
        }
    }
    for error in &reply.server_errors {
        add(["", "", "", "", "", "", error]);
    }
    Ok(CsvTable::new(&columns::EXTENSION, rows))
}

/// Answers a request for `/csv/NAME`, whose caller has the read right.
pub async fn answer(api: &Api, name: &str, query_string: &str) -> Result<Response, Status> {
    let parameters = CsvParameters::parse(query_string);
    let table = match name {
        "sessions" => listing(api, parameters.sessions_request()?, &parameters).await?,
        "queries" => listing(api, parameters.queries_request()?, &parameters).await?,
        "session" => session(api, &parameters).await?,
        "query" => query(api, &parameters).await?,
        "total_sessions_stat" => session_counts(api).await?,
        "extensions" => extensions(api, &parameters).await?,
        _ => {
            return Err(Status::not_found(
                "the routes under /csv/ are sessions, session, queries, query, total_sessions_stat and extensions",
            ));
        }
    };
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename={name}.csv")),
    ];
    let body = table.to_bytes().map_err(|error| Status::internal(error.to_string()))?;
    let mut response = (headers, body).into_response();
    if !table.next_page_token.is_empty() {
        let token = HeaderValue::from_str(&table.next_page_token).expect("a token is base 64");
        response.headers_mut().insert(NEXT_PAGE_HEADER, token);
    }
    Ok(response)
}

/// Turns an error into a line of plain text, since the caller is a program.
pub fn failure(status: &Status) -> Response {
    let message = format!("{}\n", status.message());
    let code = match status.code() {
        Code::Unauthenticated => {
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message)
                .into_response();
        }
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (code, message).into_response()
}
