//! A PostgreSQL client that sends exactly the messages it is told to. Drivers choose their own,
//! and which ones are sent is what the tests are about.

use std::{
    io::{self, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

/// Front-end messages, to be joined and given to [`Client::exchange`].
pub mod message {
    fn framed(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        [&[kind][..], &u32::try_from(body.len() + 4).expect("it is under 4 GiB").to_be_bytes(), &body]
            .concat()
    }

    pub fn query(sql: impl AsRef<[u8]>) -> Vec<u8> {
        framed(b'Q', &[sql.as_ref(), b"\0"])
    }

    pub fn parse(name: &str, sql: &str) -> Vec<u8> {
        framed(b'P', &[name.as_bytes(), b"\0", sql.as_bytes(), b"\0\0\0"])
    }

    pub fn describe(name: &str) -> Vec<u8> {
        framed(b'D', &[b"S", name.as_bytes(), b"\0"])
    }

    /// To the unnamed portal, with no parameters.
    pub fn bind(name: &str) -> Vec<u8> {
        framed(b'B', &[b"\0", name.as_bytes(), b"\0\0\0\0\0\0\0"])
    }

    /// To the unnamed portal, with one parameter.
    pub fn bind_text(name: &str, value: &str) -> Vec<u8> {
        let length = u32::try_from(value.len()).expect("it is under 4 GiB").to_be_bytes();
        framed(b'B', &[b"\0", name.as_bytes(), b"\0\0\0\0\x01", &length, value.as_bytes(), b"\0\0"])
    }

    /// A `row_limit` of 0 means all.
    pub fn execute(row_limit: u32) -> Vec<u8> {
        framed(b'E', &[b"\0", &row_limit.to_be_bytes()])
    }

    pub fn sync() -> Vec<u8> {
        framed(b'S', &[])
    }

    pub fn flush() -> Vec<u8> {
        framed(b'H', &[])
    }

    /// Parse, Bind and Execute, with no Sync.
    pub fn extended(sql: &str) -> Vec<u8> {
        [parse("", sql), bind(""), execute(0)].concat()
    }

    /// The data of a COPY, and its end.
    pub fn copy_data(data: &[u8]) -> Vec<u8> {
        [framed(b'd', &[data]), framed(b'c', &[])].concat()
    }
}

/// What came back, up to ReadyForQuery or the connection's end.
#[derive(Debug, Default)]
pub struct Reply {
    /// As text; NULL is empty.
    pub rows: Vec<Vec<String>>,
    /// The SQLSTATE and the message.
    pub error: Option<(String, String)>,
    pub notices: Vec<String>,
}

pub struct Client {
    stream: BufReader<UnixStream>,
    pub pid: i32,
    /// Its id in the agent's API.
    pub session: i32,
    /// The last query that [`Self::run`] has seen to its end, unless that has been started again.
    pub finished: Option<String>,
}

fn field(body: &[u8], code: u8) -> String {
    let found = body.split(|&byte| byte == 0).find(|field| field.first() == Some(&code));
    String::from_utf8_lossy(found.map_or(&[], |field| &field[1..])).into_owned()
}

fn columns(mut body: &[u8]) -> Vec<String> {
    let mut row = Vec::new();
    while let Some((length, rest)) = body.split_first_chunk() {
        let (value, rest) = rest.split_at(i32::from_be_bytes(*length).try_into().unwrap_or(0));
        row.push(String::from_utf8_lossy(value).into_owned());
        body = rest;
    }
    row
}

impl Client {
    /// The server must trust the connection.
    pub fn connect(socket: &Path, user: &str, database: &str, options: &str) -> io::Result<Self> {
        let stream = BufReader::new(UnixStream::connect(socket)?);
        let mut client = Self { stream, pid: 0, session: 0, finished: None };
        let body = format!("\0\x03\0\0user\0{user}\0database\0{database}\0options\0{options}\0\0");
        client.send(&[&u32::try_from(body.len() + 4).unwrap_or(0).to_be_bytes(), body.as_bytes()].concat());
        match client.receive().error {
            None if client.pid != 0 => Ok(Self { session: client.pid, ..client }),
            error => Err(io::Error::other(format!("cannot log in: {error:?}"))),
        }
    }

    /// The same connection, for a thread that receives while this one sends. No reply may be on its way.
    #[must_use]
    pub fn duplicate(&self) -> Self {
        let stream = self.stream.get_ref().try_clone().expect("there is a descriptor to spare");
        Self { stream: BufReader::new(stream), finished: None, ..*self }
    }

    pub fn send(&mut self, messages: &[u8]) {
        // A closed connection shows in the reply.
        let _ = self.stream.get_mut().write_all(messages);
    }

    fn next_message(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        self.stream.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
        self.stream.read_exact(&mut body).map(|()| (kind, body))
    }

    pub fn receive(&mut self) -> Reply {
        let mut reply = Reply::default();
        loop {
            let Ok((kind, body)) = self.next_message() else {
                reply.error.get_or_insert(("08006".into(), "the connection was closed".into()));
                return reply;
            };
            match kind {
                b'Z' => return reply,
                b'K' => self.pid = body.first_chunk().map_or(0, |pid| i32::from_be_bytes(*pid)),
                b'D' => reply.rows.push(columns(&body[2..])),
                b'E' => reply.error = Some((field(&body, b'C'), field(&body, b'M'))),
                b'N' => reply.notices.push(field(&body, b'M')),
                _ => {}
            }
        }
    }

    /// One round trip, which may fail.
    pub fn exchange(&mut self, messages: &[Vec<u8>]) -> Reply {
        self.send(&messages.concat());
        self.receive()
    }

    /// Starts a simple query; [`Self::receive`] waits for its end.
    pub fn start(&mut self, sql: &str) {
        self.finished.take_if(|finished| finished == sql);
        self.send(&message::query(sql));
    }

    /// A simple query that must succeed.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Reply {
        let reply = self.exchange(&[message::query(sql)]);
        assert!(reply.error.is_none(), "{sql} failed: {:?}", reply.error);
        self.finished = Some(sql.into());
        reply
    }

    /// The first column of the first row.
    #[track_caller]
    pub fn value<T: std::str::FromStr>(&mut self, sql: &str) -> T {
        let value = self.run(sql).rows.first().and_then(|row| row[0].parse().ok());
        value.unwrap_or_else(|| panic!("{sql} gave no value of the type wanted"))
    }
}
