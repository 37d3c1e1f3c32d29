//! Where statements are exported as OpenTelemetry spans.

use std::env;

use anyhow::{Result, anyhow};
use clap::Args;
use yagpcc_otlp::{Endpoint, Protocol};

use super::parsers::is_off;

/// OpenTelemetry's own variables for the protocol, the stronger one first.
const PROTOCOL_VARIABLES: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"];

#[derive(Args)]
#[command(next_help_heading = "Tracing")]
pub struct OtlpOptions {
    /// On a master, export each statement that is kept one by one as a span to this OTLP receiver, such as http://localhost:4318
    #[arg(long, env = "YAGPCC_OTLP_ENDPOINT", hide_env_values = true, value_name = "URL")]
    #[expect(clippy::doc_markdown, reason = "it is the text of --help")]
    otlp_endpoint: Option<String>,
    /// How the spans are sent [default: grpc on port 4317 and http/protobuf on any other]
    #[arg(long, env = "YAGPCC_OTLP_PROTOCOL", value_name = "PROTOCOL")]
    otlp_protocol: Option<Protocol>,
}

impl OtlpOptions {
    /// The receiver, if there is one. The URL is not left to a flag's parser, whose errors would quote its password.
    pub fn endpoint(&self) -> Result<Option<Endpoint>> {
        let Some(url) = self.otlp_endpoint.as_deref().filter(|url| !url.trim().is_empty() && !is_off(url))
        else {
            return Ok(None);
        };
        let endpoint = Endpoint::parse(url, self.protocol()?);
        endpoint.map(Some).map_err(|why| anyhow!("--otlp-endpoint {why}"))
    }

    fn protocol(&self) -> Result<Option<Protocol>> {
        if self.otlp_protocol.is_some() {
            return Ok(self.otlp_protocol);
        }
        for variable in PROTOCOL_VARIABLES {
            if let Some(name) = env::var(variable).ok().filter(|name| !name.is_empty()) {
                return name.parse().map(Some).map_err(|why| anyhow!("{variable} cannot be {name:?}: {why}"));
            }
        }
        Ok(None)
    }
}
