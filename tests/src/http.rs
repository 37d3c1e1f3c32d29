//! One plain HTTP request to an agent's console.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use crate::Agent;

#[derive(Debug)]
pub struct HttpReply {
    pub code: u16,
    /// With names in lower case.
    pub headers: String,
    pub body: String,
}

impl Agent {
    /// Its console's `HOST:PORT`.
    pub fn console(&self) -> String {
        let log = self.log();
        log.split_once("the console is at ")
            .and_then(|(_, rest)| rest.split_once("://")?.1.split_once(';'))
            .expect("it serves one")
            .0
            .into()
    }

    /// `request` is a method and a path. Unless `headers` have a `Host`, that is the console's address.
    pub fn http(&self, request: &str, headers: &[&str], body: &str) -> HttpReply {
        let address = self.console();
        let host = format!("Host: {address}");
        let host = headers.iter().all(|header| !header.starts_with("Host:")).then_some(&*host);
        let lines =
            headers.iter().copied().chain(host).fold(String::new(), |all, header| all + header + "\r\n");
        let mut stream = TcpStream::connect(address).expect("it listens");
        let mut reply = String::new();
        let request = format!("{request} HTTP/1.0\r\n{lines}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).expect("it reads");
        stream.read_to_string(&mut reply).expect("it answers");
        let (headers, body) = reply.split_once("\r\n\r\n").expect("it is HTTP");
        HttpReply {
            code: headers[9..12].parse().expect("it has a code"),
            headers: headers.into(),
            body: body.into(),
        }
    }

    /// The header that a program sends with the `read` or the `admin` token.
    pub fn bearer(&self, right: &str) -> String {
        let token = std::fs::read_to_string(self.launch.state().join(format!("{right}.token")))
            .expect("it has tokens");
        format!("Authorization: Bearer {}", token.trim())
    }

    /// One that signs a browser in.
    pub fn console_link(&self, arguments: &[&str]) -> String {
        String::from_utf8_lossy(&self.cli(&[&["console"], arguments].concat()).stdout).trim().into()
    }
}
