//! A receiver of webhooks, which can be made to fail.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;

use crate::{Certificates, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookAnswer {
    Status(u16),
    /// It reads the request, and keeps the connection open without a word.
    Silence,
    /// It closes the connection.
    HangUp,
}

#[derive(Clone, Debug)]
pub struct HookRequest {
    /// The request's line and its headers.
    pub head: String,
    pub body: Value,
    pub answer: HookAnswer,
}

struct HookState {
    answer: HookAnswer,
    requests: Vec<HookRequest>,
}

pub struct Hook {
    pub port: u16,
    state: Arc<Mutex<HookState>>,
}

impl Hook {
    /// Listens on loopback, with TLS if it is given certificates, and answers 200 until it is told otherwise.
    pub fn start(certificates: Option<&Certificates>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let port = listener.local_addr().expect("it is bound").port();
        let state = Arc::new(Mutex::new(HookState { answer: HookAnswer::Status(200), requests: Vec::new() }));
        let tls = certificates.map(server_config);
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (state, tls) = (Arc::clone(&shared), tls.clone());
                thread::spawn(move || serve(stream, tls, &state));
            }
        });
        Self { port, state }
    }

    pub fn answer_with(&self, answer: HookAnswer) {
        self.state.lock().expect("no thread panics").answer = answer;
    }

    pub fn requests(&self) -> Vec<HookRequest> {
        self.state.lock().expect("no thread panics").requests.clone()
    }

    /// The bodies about one rule that it has accepted.
    pub fn accepted(&self, rule: &str) -> Vec<Value> {
        let accepted =
            self.requests().into_iter().filter(|request| request.answer == HookAnswer::Status(200));
        accepted.map(|request| request.body).filter(|body| body["rule"] == rule).collect()
    }

    /// Waits for the first of those.
    #[track_caller]
    pub fn first_accepted(&self, rule: &str) -> Value {
        eventually(&format!("a notification of {rule}"), || self.accepted(rule).into_iter().next())
    }
}

#[expect(deprecated, reason = "the post-quantum provider would add a large C library to every build")]
fn server_config(certificates: &Certificates) -> Arc<ServerConfig> {
    let chain = vec![CertificateDer::from_pem_file(&certificates.certificate).expect("it is PEM")];
    let key = PrivateKeyDer::from_pem_file(&certificates.key).expect("it is PEM");
    Arc::new(ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).expect("they match"))
}

fn serve(stream: TcpStream, tls: Option<Arc<ServerConfig>>, state: &Mutex<HookState>) -> io::Result<()> {
    match tls {
        Some(config) => {
            answer(StreamOwned::new(ServerConnection::new(config).map_err(io::Error::other)?, stream), state)
        }
        None => answer(stream, state),
    }
}

fn answer(stream: impl Read + Write, state: &Mutex<HookState>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length =
        head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    let answer = {
        let mut state = state.lock().expect("no thread panics");
        let answer = state.answer;
        state.requests.push(HookRequest {
            head,
            body: serde_json::from_slice(&body).unwrap_or_default(),
            answer,
        });
        answer
    };
    match answer {
        HookAnswer::Status(code) => {
            write!(
                stream.get_mut(),
                "HTTP/1.1 {code} Answer\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            )?;
            stream.get_mut().flush()
        }
        HookAnswer::Silence => stream.read_to_end(&mut body).map(drop),
        HookAnswer::HangUp => Ok(()),
    }
}
