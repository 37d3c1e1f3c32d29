//! Which path leads where, and what must be true before it does.

use std::sync::Arc;

use axum::{
    extract::Request,
    http::{Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use tokio::task::block_in_place;
use tonic::{Code, Status, metadata::MetadataMap};
use yagpcc_api::{Api, COOKIE_SECONDS, Caller, Right};

use crate::{
    csv, guard, layout,
    layout::{AgentSummary, Page},
    metrics,
    page_request::{PageRequest, UrlParameters},
    pages,
};

const MAX_FORM_BYTES: usize = 16 << 10;

const CSV_PREFIX: &str = "/csv/";

/// The static files: path, content type and text.
const ASSETS: [(&str, &str, &str); 3] = [
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// Answers HTTP requests.
pub struct Console {
    pub api: Arc<Api>,
    /// The names that browsers may know this host by.
    pub host_names: Vec<String>,
    pub is_tls: bool,
    /// The name of the sign-in cookie. It includes the port, since the ports of a host share their cookies.
    pub cookie_name: String,
}

fn html(code: StatusCode, page: &Page, agent: Option<&AgentSummary>) -> Response {
    (code, [(header::CONTENT_TYPE, "text/html; charset=utf-8")], layout::render(page, agent).into_string())
        .into_response()
}

/// Returns `path` if it is on this site, and otherwise `/`, so that a link cannot redirect to another site.
fn local_path(path: &str) -> &str {
    let is_ours = path.starts_with('/')
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_ours { path } else { "/" }
}

impl Console {
    pub async fn answer(&self, request: Request) -> Response {
        let (request, body) = request.into_parts();
        let mut response = match axum::body::to_bytes(body, MAX_FORM_BYTES).await {
            Ok(body) => self.route(&request, &body).await,
            Err(_) => (StatusCode::PAYLOAD_TOO_LARGE, "a request has 16 KiB at most\n").into_response(),
        };
        guard::add_headers(response.headers_mut());
        response
    }

    /// Applies the guards and picks the handler. The order of the arms matters: each guard covers those below.
    async fn route(&self, request: &Parts, body: &[u8]) -> Response {
        let path = request.uri.path();
        let is_post = request.method == Method::POST;
        let query_string = request.uri.query().unwrap_or_default();
        let parameters = UrlParameters::parse(if is_post { body } else { query_string.as_bytes() });
        let is_csv = path.starts_with(CSV_PREFIX);
        let is_allowed = [Method::GET, Method::HEAD].contains(&request.method) || (is_post && !is_csv);
        match path {
            _ if !is_allowed => StatusCode::METHOD_NOT_ALLOWED.into_response(),
            "/ping" => self.api.health.ping().await.into_response(),
            // Under TLS the browser has checked the name against our certificate.
            _ if !self.is_tls && !guard::has_known_host(request, &self.host_names) => (
                StatusCode::MISDIRECTED_REQUEST,
                "the console does not go by this name; start the agent with --http-host NAME\n",
            )
                .into_response(),
            _ if is_post && !guard::is_same_origin(request) => {
                (StatusCode::FORBIDDEN, "the request comes from another site\n").into_response()
            }
            "/metrics" => match metrics::render(&self.api).await {
                Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
                    .into_response(),
                Err(status) => {
                    (StatusCode::INTERNAL_SERVER_ERROR, status.message().to_owned()).into_response()
                }
            },
            _ if is_csv => self.csv(request).await.unwrap_or_else(|status| csv::failure(&status)),
            "/sign-in" => self.sign_in(request, &parameters),
            "/sign-out" if is_post => self.sign_out(request),
            _ => match ASSETS.iter().find(|(asset_path, ..)| *asset_path == path) {
                Some(&(_, content_type, text)) => {
                    ([(header::CONTENT_TYPE, content_type)], text).into_response()
                }
                None => self
                    .page(request, parameters)
                    .await
                    .unwrap_or_else(|status| self.failure(request, &status)),
            },
        }
    }

    /// Sets the sign-in cookie, and redirects to `next`.
    fn set_cookie(&self, value: &str, seconds: i64, next: &str) -> Response {
        let cookie = format!(
            "{}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{}",
            self.cookie_name,
            if self.is_tls { "; Secure" } else { "" }
        );
        ([(header::SET_COOKIE, cookie)], Redirect::to(local_path(next))).into_response()
    }

    /// Revokes the cookie that came with the request, if one did.
    fn revoke_cookie(&self, request: &Parts) -> std::io::Result<()> {
        let Some(cookie) = guard::cookie(request, &self.cookie_name) else { return Ok(()) };
        block_in_place(|| self.api.access.sign_out(cookie))
    }

    fn sign_out(&self, request: &Parts) -> Response {
        match self.revoke_cookie(request) {
            Ok(()) => self.set_cookie("", 0, "/"),
            Err(error) => {
                self.failure(request, &Status::unavailable(format!("You are signed out, but {error}.")))
            }
        }
    }

    /// Exchanges a token from the form, or the code in a link, for a cookie.
    fn sign_in(&self, request: &Parts, parameters: &UrlParameters) -> Response {
        if let Some(cookie) = block_in_place(|| self.api.access.sign_in(parameters.get("code"))) {
            // The browser forgets its old cookie now, and could never sign that one out. A failure is logged.
            let _ = self.revoke_cookie(request);
            return self.set_cookie(&cookie, COOKIE_SECONDS, parameters.get("next"));
        }
        let why = if request.method == Method::POST {
            "That is not one of the agent's tokens."
        } else {
            "That link has been used, or is too old."
        };
        html(StatusCode::UNAUTHORIZED, &layout::sign_in(why, local_path(parameters.get("next"))), None)
    }

    /// Returns the right and the caller that a request's token or cookie shows, or fails if that is not `needed`.
    fn identify(&self, needed: Right, request: &Parts) -> Result<(Right, Caller), Status> {
        let credentials = tonic::Request::from_parts(
            MetadataMap::from_headers(request.headers.clone()),
            request.extensions.clone(),
            (),
        );
        self.api.access.identify(needed, &credentials, guard::cookie(request, &self.cookie_name))
    }

    async fn csv(&self, request: &Parts) -> Result<Response, Status> {
        self.identify(Right::Read, request)?;
        let name = request.uri.path().strip_prefix(CSV_PREFIX).unwrap_or_default();
        csv::answer(&self.api, name, request.uri.query().unwrap_or_default()).await
    }

    /// Identifies the caller, and answers with the page or the action at the request's path.
    async fn page(&self, request: &Parts, parameters: UrlParameters) -> Result<Response, Status> {
        let path: Vec<_> = request.uri.path().split('/').filter(|part| !part.is_empty()).collect();
        let is_post = request.method == Method::POST;
        let needed = if is_post || path.first() == Some(&"profile") { Right::Admin } else { Right::Read };
        let (right, caller) = self.identify(needed, request)?;
        let request = PageRequest {
            api: &self.api,
            right,
            caller: Caller(format!("{} through the console", caller.0)),
            parameters,
        };
        if is_post { act(&request, &path).await } else { self.show(&request, &path).await }
    }

    /// Answers a GET or a HEAD.
    async fn show(&self, request: &PageRequest<'_>, path: &[&str]) -> Result<Response, Status> {
        let page = match path {
            [] => pages::overview(request).await?,
            ["sessions"] => pages::sessions(request, pages::SessionList::All).await?,
            ["queries"] => pages::sessions(request, pages::SessionList::Running).await?,
            ["blocking"] => pages::blocking(request).await?,
            ["history"] => pages::history(request).await?,
            ["hosts"] => pages::hosts(request).await?,
            ["rules"] => pages::rules(request).await?,
            ["query", key] => pages::query(request, key).await?,
            ["query", key, "cancel"] => pages::confirm_cancel(request, key).await?,
            ["session", key, "terminate"] => pages::confirm_terminate(request, key).await?,
            ["profile", name] => return pages::download_profile(request, name).await,
            _ => return Err(no_such_page()),
        };
        Ok(html(StatusCode::OK, &page, Some(&self.agent_summary())))
    }

    fn agent_summary(&self) -> AgentSummary<'_> {
        AgentSummary { hostname: &self.api.identity.hostname, problems: self.api.node.status().problems }
    }

    /// Turns an error into a page, which is the sign-in form if the caller is unknown.
    fn failure(&self, request: &Parts, status: &Status) -> Response {
        let code = match status.code() {
            Code::Unauthenticated => {
                let next = request.uri.path_and_query().map_or("/", |path| path.as_str());
                return html(StatusCode::UNAUTHORIZED, &layout::sign_in("", local_path(next)), None);
            }
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::FailedPrecondition => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        html(
            code,
            &layout::failure(code.canonical_reason().unwrap_or_default(), status.message()),
            Some(&self.agent_summary()),
        )
    }
}

fn no_such_page() -> Status {
    Status::not_found("there is no such page")
}

/// Does what a POST asks, and redirects to the page that shows the result.
async fn act(request: &PageRequest<'_>, path: &[&str]) -> Result<Response, Status> {
    let next = match path {
        ["query", key, "cancel"] => pages::cancel(request, key).await?,
        ["query", key, "profile"] => pages::start_profile(request, key).await?,
        ["session", key, "terminate"] => pages::terminate(request, key).await?,
        _ => return Err(no_such_page()),
    };
    Ok(Redirect::to(&next).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_stays_on_this_site() {
        assert_eq!(local_path("/history?since=1h"), "/history?since=1h");
        for path in ["", "https://other.invalid", "//other.invalid", "/\\other.invalid", "/\t/other.invalid"]
        {
            assert_eq!(local_path(path), "/", "{path}");
        }
    }
}
