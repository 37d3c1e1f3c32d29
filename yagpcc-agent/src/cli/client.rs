//! How client commands reach the agent.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use clap::Args;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{StateDirectory, output::Format};
use crate::api::{read_pem, read_token};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct ClientOptions {
    /// The agent: HOST:PORT, https://HOST:PORT, or a socket's path [default: the socket in the state directory]
    #[arg(long, env = "YAGPCC_ADDR")]
    addr: Option<String>,
    /// File with the read or admin token; root and the server's owner need none on the socket
    #[arg(long, env = "YAGPCC_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Authority that signed the agent's certificate; implies TLS
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Our certificate, for an agent that asks for one
    #[arg(long, requires = "tls_key", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, requires = "tls_cert", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    #[arg(long, default_value = "table", ignore_case = true)]
    pub format: Format,
    #[command(flatten)]
    state: StateDirectory,
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

pub type Connection = InterceptedService<Channel, Bearer>;

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// A failed call, as one line.
#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
pub fn failed(status: Status) -> anyhow::Error {
    match status.code() {
        tonic::Code::Unauthenticated => anyhow!(
            "the agent refused us: run with sudo on its host, or pass --token-file with its read.token"
        ),
        _ if std::error::Error::source(&status).is_some() => {
            anyhow!("the call failed: {}; does the agent expect TLS?", root_cause(&status))
        }
        _ => anyhow!("{}", status.message()),
    }
}

impl ClientOptions {
    /// The agent of that state directory.
    pub const fn local(state: StateDirectory) -> Self {
        Self {
            addr: None,
            token_file: None,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            format: Format::Table,
            state,
        }
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint> {
        let encrypted = self.tls_ca.is_some() || self.tls_cert.is_some() || address.starts_with("https://");
        let url = match address.trim_start_matches("unix:") {
            path if path.starts_with(['/', '.']) => {
                return Ok(Endpoint::from_shared(format!("unix:{}", path.trim_start_matches("//")))?);
            }
            _ if address.contains("://") => address.to_owned(),
            _ => format!("{}://{address}", if encrypted { "https" } else { "http" }),
        };
        let endpoint = Endpoint::from_shared(url)
            .map_err(|_| anyhow!("--addr is HOST:PORT, https://HOST:PORT or a socket's path"))?;
        if !encrypted {
            return Ok(endpoint);
        }
        let mut tls = match &self.tls_ca {
            Some(authority) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(authority)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) {
            tls = tls.identity(Identity::from_pem(read_pem(certificate)?, read_pem(key)?));
        }
        endpoint.tls_config(tls).map_err(|error| anyhow!("cannot use the TLS files: {}", root_cause(&error)))
    }

    pub async fn connect(&self) -> Result<Connection> {
        let token = self
            .token_file
            .as_ref()
            .map(|path| read_token(path).map_err(|error| anyhow!("cannot use {}: {error}", path.display())));
        let header = token.transpose()?.map(|token| format!("Bearer {token}").parse()).transpose()?;
        let address = match &self.addr {
            Some(address) => address.clone(),
            None => std::path::absolute(self.state.socket())?.display().to_string(),
        };
        let channel = self
            .endpoint(&address)?
            .connect_timeout(TIMEOUT)
            .timeout(TIMEOUT)
            .connect()
            .await
            .map_err(|error| {
                anyhow!(
                    "no agent answers at {address} ({}); start one with `sudo yagpcc serve`, or pass --addr",
                    root_cause(&error)
                )
            })?;
        Ok(InterceptedService::new(channel, Bearer(header)))
    }
}
