//! Sets up OpenTelemetry's exporter, which encodes a batch of spans, sends it, and tries again if that may help.

use std::{collections::HashMap, env, io, sync::Arc, time::Duration};

use opentelemetry::KeyValue;
use opentelemetry_otlp::{RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    resource::{EnvResourceDetector, ResourceDetector, TelemetryResourceDetector},
    trace::{SpanData, SpanExporter as _},
};
use percent_encoding::percent_decode_str;
use tokio::time::{sleep, timeout};
use tonic::{metadata::MetadataMap, transport};
use yagpcc_net::{TlsFiles, root_cause};

use crate::{
    endpoint::{Endpoint, Protocol},
    http_client::BlockingClient,
};

/// How long one request may take.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a batch is sent again and again before it is dropped.
const RETRY_FOR: Duration = Duration::from_mins(5);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
/// It is shorter than the wait at a stop, so that a receiver that is back by then still gets the last spans.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);
/// What the exporter's error says if a gRPC connection has broken during a request. It has no other form than text.
const BROKEN_CONNECTION: &str = "Unknown: transport error";

/// What can tell why the receiver takes no spans.
enum Transport {
    Http(Arc<BlockingClient>),
    Grpc(Box<transport::Endpoint>),
}

/// It has no `Debug`, since that of OpenTelemetry's exporter prints the URL and the headers.
pub struct Exporter {
    inner: SpanExporter,
    transport: Transport,
}

impl Exporter {
    /// Makes an exporter without connecting. OpenTelemetry's builder adds the headers that its variables give.
    pub fn new(endpoint: &Endpoint, hostname: &str) -> io::Result<Self> {
        let mut exporter = match endpoint.protocol {
            Protocol::Http => Self::over_http(endpoint)?,
            Protocol::Grpc => Self::over_grpc(endpoint)?,
        };
        exporter.inner.set_resource(&resource(hostname));
        Ok(exporter)
    }

    fn over_http(endpoint: &Endpoint) -> io::Result<Self> {
        let client = Arc::new(BlockingClient::new(REQUEST_TIMEOUT));
        let headers = endpoint.authorization.iter().map(|value| ("authorization".to_owned(), value.clone()));
        let builder = SpanExporter::builder()
            .with_http()
            .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
            .with_endpoint(format!("{}{}", endpoint.origin, endpoint.target))
            .with_headers(headers.collect::<HashMap<_, _>>())
            .with_shared_http_client(Arc::<BlockingClient>::clone(&client))
            .with_timeout(RETRY_FOR)
            .with_retry_policy(retry_policy());
        Ok(Self { inner: builder.build().map_err(io::Error::other)?, transport: Transport::Http(client) })
    }

    fn over_grpc(endpoint: &Endpoint) -> io::Result<Self> {
        let server = TlsFiles::default().endpoint(&endpoint.origin)?;
        let server = server.ok_or_else(|| io::Error::other("its address is malformed"))?;
        let server = server.connect_timeout(REQUEST_TIMEOUT).timeout(REQUEST_TIMEOUT);
        let mut metadata = MetadataMap::new();
        if let Some(value) = &endpoint.authorization {
            metadata.insert("authorization", value.parse().map_err(io::Error::other)?);
        }
        let builder = SpanExporter::builder()
            .with_tonic()
            .with_channel(server.connect_lazy())
            .with_metadata(metadata)
            .with_timeout(RETRY_FOR)
            .with_retry_policy(retry_policy());
        Ok(Self {
            inner: builder.build().map_err(io::Error::other)?,
            transport: Transport::Grpc(server.into()),
        })
    }

    /// Sends spans until the receiver takes or refuses them, or the time is up.
    ///
    /// An error has the receiver's status, and none of its words, which could repeat a header.
    pub async fn export(&self, spans: Vec<SpanData>) -> Result<(), String> {
        // A gRPC request's own timeout does not cover a reply that begins and never ends.
        let outcome = timeout(RETRY_FOR + REQUEST_TIMEOUT, self.export_past_breaks(spans)).await;
        let error = match outcome {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(OTelSdkError::InternalFailure(why))) => why,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it did not answer".into(),
        };
        match &self.transport {
            Transport::Http(client) => Err(client.last_failure().unwrap_or(error)),
            Transport::Grpc(_) => Err(error),
        }
    }

    /// Exports, and does so again after a broken gRPC connection, which OpenTelemetry's exporter takes for a refusal.
    ///
    /// A proxy breaks each connection while the receiver behind it restarts.
    async fn export_past_breaks(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            match self.inner.export(spans.clone()).await {
                Err(OTelSdkError::InternalFailure(why)) if why.contains(BROKEN_CONNECTION) => {
                    sleep(delay).await;
                }
                outcome => return outcome,
            }
            delay = MAX_RETRY_DELAY.min(2 * delay);
        }
    }

    /// Says why an export that is under way has not ended, as far as that can be told.
    pub async fn why_stalled(&self) -> String {
        let failure = match &self.transport {
            Transport::Http(client) => client.last_failure(),
            // The exporter does not tell of an attempt that it is going to repeat.
            Transport::Grpc(server) => server.connect().await.err().map(|error| root_cause(&error)),
        };
        failure.unwrap_or_else(|| "it is busy, hangs up or does not answer".into())
    }
}

/// The delay doubles with each attempt. Only the time limits their number.
fn retry_policy() -> RetryPolicy {
    RetryPolicy::recommended()
        .with_max_retries(usize::MAX)
        .with_initial_delay(FIRST_RETRY_DELAY)
        .with_max_delay(MAX_RETRY_DELAY)
}

/// Describes the source of the spans. `OTEL_RESOURCE_ATTRIBUTES` overrides the defaults, and `OTEL_SERVICE_NAME` that.
fn resource(hostname: &str) -> Resource {
    // The SDK leaves the values percent-encoded.
    let given = EnvResourceDetector::new().detect();
    let given = given.iter().map(|(key, value)| {
        KeyValue::new(key.clone(), percent_decode_str(&value.as_str()).decode_utf8_lossy().into_owned())
    });
    let mut builder = Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_service_name("yagpcc")
        .with_attribute(KeyValue::new("host.name", hostname.to_owned()))
        .with_attributes(given);
    if let Some(name) = env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty()) {
        builder = builder.with_service_name(name);
    }
    builder.build()
}
