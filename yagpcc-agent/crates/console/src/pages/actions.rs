//! Cancelling and terminating: a page that shows the target, whose form does it. Both name the target
//! by its full key, so one that has ended meanwhile is left alone.

use maud::html;
use tonic::Status;
use yagpcc_present::units;
use yagpcc_proto::{
    GetGpSessionReq, SessionKey, TerminateQueryRequest, TerminateResponse, TerminateResponseStatusCode,
    TerminateSessionRequest, action_service_server::ActionService, get_gp_info_server::GetGpInfo,
};

use super::query::fetch_query;
use crate::{
    layout::Page,
    page_request::{PageRequest, parse_query_key},
};

/// A page that asks before an action.
struct Confirmation {
    title: String,
    explanation: String,
    sql: String,
    /// The path that the form posts to.
    action_path: String,
    back_path: String,
    /// The label of the button that confirms; `None` if nothing is left to do.
    button: Option<&'static str>,
}

impl Confirmation {
    fn into_page(self) -> Page {
        let body = html! {
            section.card.narrow {
                h1 { (self.title) }
                p { (self.explanation) }
                pre tabindex="0" { (self.sql) }
                form.filters method="post" action=(self.action_path) {
                    @if let Some(label) = self.button { button.danger #confirm { (label) } }
                    a.button href=(self.back_path) { "Leave it" }
                }
            }
        };
        Page { title: self.title, tab: "", refresh_seconds: 0, body }
    }
}

fn ensure_success(reply: &TerminateResponse) -> Result<(), Status> {
    if reply.status_code() == TerminateResponseStatusCode::Success {
        Ok(())
    } else {
        Err(Status::failed_precondition(format!("Nothing was done: {}", reply.status_text)))
    }
}

pub async fn confirm_cancel(request: &PageRequest<'_>, key: &str) -> Result<Page, Status> {
    let stat = fetch_query(request, key).await?.query_stat.unwrap_or_default();
    let key = units::key(stat.query_key);
    let info = stat.query_info.clone().unwrap_or_default();
    let is_over = yagpcc_present::statement::is_over(&stat);
    let explanation = if is_over {
        "It has ended already.".into()
    } else {
        let nested = if stat.query_level == 0 {
            ""
        } else {
            "It runs inside another, and the whole of that is cancelled. "
        };
        format!("It is {}'s, in {}. {nested}Its session stays open.", info.user_name, info.database_name)
    };
    let confirmation = Confirmation {
        title: format!("Cancel query {key}?"),
        explanation,
        sql: info.query_text,
        action_path: format!("/query/{key}/cancel"),
        back_path: format!("/query/{key}"),
        button: if is_over { None } else { Some("Cancel the query") },
    };
    Ok(confirmation.into_page())
}

/// Cancels a statement, and returns the path to go on to.
pub async fn cancel(request: &PageRequest<'_>, key: &str) -> Result<String, Status> {
    let query_key = Some(parse_query_key(key)?);
    let reply = request.api.terminate_query(request.rpc(TerminateQueryRequest { query_key })).await?;
    ensure_success(reply.get_ref())?;
    Ok(format!("/query/{}", units::key(query_key)))
}

fn parse_session_key(text: &str) -> Result<SessionKey, Status> {
    let parsed = text
        .split_once('-')
        .and_then(|(epoch, id)| Some(SessionKey { tm_id: epoch.parse().ok()?, sess_id: id.parse().ok()? }));
    parsed.ok_or_else(|| Status::invalid_argument("a session is two numbers, TMID-SSID"))
}

pub async fn confirm_terminate(request: &PageRequest<'_>, key: &str) -> Result<Page, Status> {
    let message = request.rpc(GetGpSessionReq { session_key: Some(parse_session_key(key)?) });
    let session = request.api.get_gp_session(message).await?.into_inner().sessions_state.unwrap_or_default();
    let SessionKey { sess_id, tm_id } = session.session_key.unwrap_or_default();
    let info = session.session_info.unwrap_or_default();
    let explanation = format!(
        "It is {}'s, in {}, and is {}. Its transaction is rolled back.",
        info.user, info.database, info.state
    );
    let confirmation = Confirmation {
        title: format!("End session {sess_id}?"),
        explanation,
        sql: session.running_query_info.unwrap_or_default().query_text,
        action_path: format!("/session/{tm_id}-{sess_id}/terminate"),
        back_path: "/sessions".into(),
        button: Some("End the session"),
    };
    Ok(confirmation.into_page())
}

/// Ends a session, and returns the path to go on to.
pub async fn terminate(request: &PageRequest<'_>, key: &str) -> Result<String, Status> {
    let message = request.rpc(TerminateSessionRequest { session_key: Some(parse_session_key(key)?) });
    ensure_success(request.api.terminate_session(message).await?.get_ref())?;
    Ok("/sessions".into())
}
