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
    guard, layout,
    layout::Page,
    metrics, pages,
    visit::{Parameters, Visit},
};

const MAX_FORM_BYTES: usize = 16 << 10;

const ASSETS: [(&str, &str, &str); 3] = [
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub struct Console {
    pub api: Arc<Api>,
    pub names: Vec<String>,
    pub is_tls: bool,
    /// Its name has the port, since a host's ports share their cookies.
    pub cookie: String,
}

fn html(code: StatusCode, page: &Page, api: Option<&Api>) -> Response {
    (code, [(header::CONTENT_TYPE, "text/html; charset=utf-8")], layout::render(page, api).into_string())
        .into_response()
}

/// Only a path of ours, so that a link cannot lead on to another site.
fn local(path: &str) -> &str {
    let is_ours = path.starts_with('/')
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_ours { path } else { "/" }
}

impl Console {
    pub async fn answer(&self, request: Request) -> Response {
        let (request, body) = request.into_parts();
        let mut response = match axum::body::to_bytes(body, MAX_FORM_BYTES).await {
            Ok(form) => self.route(&request, &Parameters::parse(&form)).await,
            Err(_) => (StatusCode::PAYLOAD_TOO_LARGE, "a request has 16 KiB at most\n").into_response(),
        };
        guard::add_headers(response.headers_mut());
        response
    }

    async fn route(&self, request: &Parts, form: &Parameters) -> Response {
        let (path, is_post) = (request.uri.path(), request.method == Method::POST);
        let parameters = Parameters::parse(request.uri.query().unwrap_or_default().as_bytes());
        match path {
            _ if !is_post && ![Method::GET, Method::HEAD].contains(&request.method) => {
                StatusCode::METHOD_NOT_ALLOWED.into_response()
            }
            "/ping" => self.api.ping().await.into_response(),
            // Under TLS the browser has checked the name against our certificate.
            _ if !self.is_tls && !guard::is_for_us(request, &self.names) => (
                StatusCode::MISDIRECTED_REQUEST,
                "the console does not go by this name; start the agent with --http-host NAME\n",
            )
                .into_response(),
            _ if is_post && !guard::is_from_us(request) => {
                (StatusCode::FORBIDDEN, "the request comes from another site\n").into_response()
            }
            "/metrics" => match metrics::render(&self.api).await {
                Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
                    .into_response(),
                Err(status) => {
                    (StatusCode::INTERNAL_SERVER_ERROR, status.message().to_owned()).into_response()
                }
            },
            "/sign-in" => self.sign_in(request, if is_post { form } else { &parameters }, is_post),
            "/sign-out" if is_post => self.sign_out(request),
            _ => match ASSETS.iter().find(|asset| asset.0 == path) {
                Some(&(_, kind, text)) => ([(header::CONTENT_TYPE, kind)], text).into_response(),
                None => self
                    .page(request, if is_post { form.clone() } else { parameters }, is_post)
                    .await
                    .unwrap_or_else(|status| self.failure(request, &status)),
            },
        }
    }

    fn set_cookie(&self, value: &str, seconds: i64, next: &str) -> Response {
        let cookie = format!(
            "{}={value}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{}",
            self.cookie,
            if self.is_tls { "; Secure" } else { "" }
        );
        ([(header::SET_COOKIE, cookie)], Redirect::to(local(next))).into_response()
    }

    /// Ends the cookie that came with the request, if one did.
    fn end_cookie(&self, request: &Parts) -> std::io::Result<()> {
        let Some(cookie) = guard::cookie(request, &self.cookie) else { return Ok(()) };
        block_in_place(|| self.api.sign_out(cookie))
    }

    fn sign_out(&self, request: &Parts) -> Response {
        match self.end_cookie(request) {
            Ok(()) => self.set_cookie("", 0, "/"),
            Err(error) => {
                self.failure(request, &Status::unavailable(format!("You are signed out, but {error}.")))
            }
        }
    }

    fn sign_in(&self, request: &Parts, given: &Parameters, is_form: bool) -> Response {
        if let Some(cookie) = block_in_place(|| self.api.sign_in(given.get("code"))) {
            // The browser forgets its old cookie now, and could never sign that one out. A failure is logged.
            let _ = self.end_cookie(request);
            return self.set_cookie(&cookie, COOKIE_SECONDS, given.get("next"));
        }
        let why = if is_form {
            "That is not one of the agent's tokens."
        } else {
            "That link has been used, or is too old."
        };
        html(StatusCode::UNAUTHORIZED, &layout::sign_in(why, local(given.get("next"))), None)
    }

    async fn page(&self, request: &Parts, parameters: Parameters, is_post: bool) -> Result<Response, Status> {
        let credentials = tonic::Request::from_parts(
            MetadataMap::from_headers(request.headers.clone()),
            request.extensions.clone(),
            (),
        );
        let parts: Vec<_> = request.uri.path().split('/').filter(|part| !part.is_empty()).collect();
        let needed = if is_post || parts.first() == Some(&"profile") { Right::Admin } else { Right::Read };
        let (right, caller) =
            self.api.identify(needed, &credentials, guard::cookie(request, &self.cookie))?;
        let visit = Visit {
            api: &self.api,
            right,
            caller: Caller(format!("{} through the console", caller.0)),
            parameters,
        };
        let page = match (&parts[..], is_post) {
            ([], false) => pages::overview(&visit).await?,
            (["sessions"], false) => pages::sessions(&visit, false).await?,
            (["queries"], false) => pages::sessions(&visit, true).await?,
            (["blocking"], false) => pages::blocking(&visit).await?,
            (["history"], false) => pages::history(&visit).await?,
            (["hosts"], false) => pages::hosts(&visit).await?,
            (["query", key], false) => pages::query(&visit, key).await?,
            (["query", key, "cancel"], false) => pages::confirm_cancel(&visit, key).await?,
            (["query", key, "cancel"], true) => {
                return Ok(Redirect::to(&pages::cancel(&visit, key).await?).into_response());
            }
            (["query", key, "profile"], true) => {
                return Ok(Redirect::to(&pages::start_profile(&visit, key).await?).into_response());
            }
            (["profile", name], false) => return pages::download_profile(&visit, name).await,
            (["session", key, "terminate"], false) => pages::confirm_terminate(&visit, key).await?,
            (["session", key, "terminate"], true) => {
                return Ok(Redirect::to(&pages::terminate(&visit, key).await?).into_response());
            }
            _ => return Err(Status::not_found("there is no such page")),
        };
        Ok(html(StatusCode::OK, &page, Some(&self.api)))
    }

    fn failure(&self, request: &Parts, status: &Status) -> Response {
        let code = match status.code() {
            Code::Unauthenticated => {
                let next = request.uri.path_and_query().map_or("/", |it| it.as_str());
                return html(StatusCode::UNAUTHORIZED, &layout::sign_in("", local(next)), None);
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
            Some(&self.api),
        )
    }
}
