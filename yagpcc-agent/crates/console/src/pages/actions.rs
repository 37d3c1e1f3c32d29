//! Cancelling and terminating: a page that shows the target, whose form does it. Both name the target
//! by its full key, so one that has ended meanwhile is left alone.

use maud::html;
use tonic::Status;
use yagpcc_present::units;
use yagpcc_proto::{
    GetGpSessionReq, QueryInfo, SessionKey, TerminateQueryRequest, TerminateResponse,
    TerminateResponseStatusCode, TerminateSessionRequest, action_service_server::ActionService,
    get_gp_info_server::GetGpInfo,
};

use super::query::{parse_key, stat};
use crate::{layout::Page, visit::Visit};

fn question(
    title: String,
    about: &str,
    info: Option<QueryInfo>,
    [action, back]: [String; 2],
    verb: Option<&str>,
) -> Page {
    let body = html! {
        section.card.narrow {
            h1 { (title) }
            p { (about) }
            pre tabindex="0" { (info.unwrap_or_default().query_text) }
            form.filters method="post" action=(action) { @if let Some(verb) = verb { button.danger #confirm { (verb) } } a.button href=(back) { "Leave it" } }
        }
    };
    Page { title, tab: "", refresh: 0, body }
}

fn outcome(reply: &TerminateResponse, next: String) -> Result<String, Status> {
    if reply.status_code() == TerminateResponseStatusCode::Success {
        Ok(next)
    } else {
        Err(Status::failed_precondition(format!("Nothing was done: {}", reply.status_text)))
    }
}

pub async fn confirm_cancel(visit: &Visit<'_>, key: &str) -> Result<Page, Status> {
    let stat = stat(visit, key).await?;
    let (key, info) = (units::key(stat.query_key), stat.query_info.clone().unwrap_or_default());
    let is_over = yagpcc_present::statement::is_over(&stat);
    let about = if is_over {
        "It has ended already.".into()
    } else {
        let nested = if stat.query_level == 0 {
            ""
        } else {
            "It runs inside another, and the whole of that is cancelled. "
        };
        format!("It is {}'s, in {}. {nested}Its session stays open.", info.user_name, info.database_name)
    };
    Ok(question(
        format!("Cancel query {key}?"),
        &about,
        stat.query_info,
        [format!("/query/{key}/cancel"), format!("/query/{key}")],
        (!is_over).then_some("Cancel the query"),
    ))
}

/// Returns the path to go on to.
pub async fn cancel(visit: &Visit<'_>, key: &str) -> Result<String, Status> {
    let query_key = Some(parse_key(key)?);
    outcome(
        visit.api.terminate_query(visit.request(TerminateQueryRequest { query_key })).await?.get_ref(),
        format!("/query/{}", units::key(query_key)),
    )
}

fn session_key(text: &str) -> Result<SessionKey, Status> {
    let parsed = text
        .split_once('-')
        .and_then(|(epoch, id)| Some(SessionKey { tm_id: epoch.parse().ok()?, sess_id: id.parse().ok()? }));
    parsed.ok_or_else(|| Status::invalid_argument("a session is two numbers, TMID-SSID"))
}

pub async fn confirm_terminate(visit: &Visit<'_>, key: &str) -> Result<Page, Status> {
    let request = visit.request(GetGpSessionReq { session_key: Some(session_key(key)?) });
    let session = visit.api.get_gp_session(request).await?.into_inner().sessions_state.unwrap_or_default();
    let (SessionKey { sess_id, tm_id }, info) =
        (session.session_key.unwrap_or_default(), session.session_info.unwrap_or_default());
    let about = format!(
        "It is {}'s, in {}, and is {}. Its transaction is rolled back.",
        info.user, info.database, info.state
    );
    let paths = [format!("/session/{tm_id}-{sess_id}/terminate"), "/sessions".into()];
    Ok(question(
        format!("End session {sess_id}?"),
        &about,
        session.running_query_info,
        paths,
        Some("End the session"),
    ))
}

pub async fn terminate(visit: &Visit<'_>, key: &str) -> Result<String, Status> {
    let request = visit.request(TerminateSessionRequest { session_key: Some(session_key(key)?) });
    outcome(visit.api.terminate_session(request).await?.get_ref(), "/sessions".into())
}
