//! Lets OpenTelemetry's exporter make its HTTP requests with the agent's own client.

use std::{fmt, time::Duration};

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use parking_lot::Mutex;

/// No more of a reply is read than this.
const MAX_REPLY_BYTES: u64 = 64 << 10;

pub struct BlockingClient {
    agent: ureq::Agent,
    /// Why the last request failed, if it did. The exporter's own error does not say.
    last_failure: Mutex<Option<String>>,
}

impl BlockingClient {
    pub fn new(timeout: Duration) -> Self {
        Self { agent: yagpcc_net::http_client(timeout), last_failure: Mutex::default() }
    }

    pub fn last_failure(&self) -> Option<String> {
        self.last_failure.lock().clone()
    }
}

/// The agent's settings are left out, since they can have a proxy's password.
impl fmt::Debug for BlockingClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockingClient").finish_non_exhaustive()
    }
}

fn exchange(agent: &ureq::Agent, request: Request<Bytes>) -> Result<Response<Bytes>, ureq::Error> {
    let (head, mut body) = agent.run(request.map(Vec::from))?.into_parts();
    // The status tells whether the spans were taken, so they must not be sent again for the sake of the body.
    let body = body.with_config().limit(MAX_REPLY_BYTES).read_to_vec().unwrap_or_default();
    Ok(Response::from_parts(head, body.into()))
}

/// An error's message, if it is of a kind that never quotes the URL.
fn describe(error: &ureq::Error) -> String {
    use ureq::Error::{ConnectionFailed, HostNotFound, Io, Rustls, Timeout};
    match error {
        Io(cause) => cause.to_string(),
        ConnectionFailed | HostNotFound | Rustls(_) | Timeout(_) => error.to_string(),
        _ => "the request failed; check that the port takes OTLP over HTTP".into(),
    }
}

#[tonic::async_trait]
impl HttpClient for BlockingClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let agent = self.agent.clone();
        let outcome = tokio::task::spawn_blocking(move || exchange(&agent, request)).await?;
        let outcome = outcome.map_err(|error| describe(&error));
        *self.last_failure.lock() = match &outcome {
            Ok(reply) if reply.status().is_success() => None,
            Ok(reply) => Some(format!("it answered {}", reply.status())),
            Err(why) => Some(why.clone()),
        };
        Ok(outcome?)
    }
}
