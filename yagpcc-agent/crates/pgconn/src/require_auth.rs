//! libpq's `require_auth`, which limits how a server may ask the client to log in.
//!
//! tokio-postgres answers whichever request it gets, so the request is checked on its way there.
//! Only the server's first message matters: after it, tokio-postgres accepts no change of method.

use std::{
    error::Error,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::error::DsnError;

/// Each method's name, and the code of the request that starts it.
const METHODS: [(&str, u32); 7] = [
    ("none", 0),
    ("password", 3),
    ("md5", 5),
    ("gss", 7),
    ("sspi", 9),
    ("scram-sha-256", 10),
    // It starts with the same request as SCRAM, which is the only mechanism that the agent would choose.
    ("oauth", u32::MAX),
];

/// An authentication request starts with the tag `R`, a length and a code.
const REQUEST_BYTES: usize = 9;

/// Whether each of [`METHODS`] is allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllowedAuth([bool; METHODS.len()]);

/// The server asked for the method with this name, which is not allowed.
#[derive(Debug, thiserror::Error)]
#[error("the server's authentication method is {0}, which require_auth does not allow")]
struct MethodRefused(&'static str);

impl AllowedAuth {
    pub const ANY: Self = Self([true; METHODS.len()]);

    /// Reads a list of the methods to allow, or of those to refuse, each of which then starts with `!`.
    pub fn parse(list: &str) -> Result<Self, DsnError> {
        let invalid = || {
            let names = METHODS.map(|(name, _)| name).join(", ");
            DsnError::Value(
                "require_auth",
                format!("a list of {names}, each at most once, with ! before all or none"),
            )
        };
        let is_negated = list.starts_with('!');
        let mut is_listed = [false; METHODS.len()];
        for item in list.split(',') {
            let name = if is_negated { item.strip_prefix('!').ok_or_else(invalid)? } else { item };
            let index = METHODS.iter().position(|&(known, _)| known == name).ok_or_else(invalid)?;
            if is_listed[index] {
                return Err(invalid());
            }
            is_listed[index] = true;
        }
        Ok(Self(is_listed.map(|is_listed| is_listed != is_negated)))
    }

    /// Checks the start of the server's first message. tokio-postgres fails on any that is not known here.
    fn check(self, start: [u8; REQUEST_BYTES]) -> Result<(), MethodRefused> {
        let [b'R', _, _, _, _, code @ ..] = start else { return Ok(()) };
        match METHODS.iter().position(|&(_, known)| known == u32::from_be_bytes(code)) {
            Some(index) if !self.0[index] => Err(MethodRefused(METHODS[index].0)),
            _ => Ok(()),
        }
    }
}

/// The sentence for the user, if `require_auth` is why a login failed.
pub fn refusal(error: &tokio_postgres::Error) -> Option<String> {
    let cause = error.source()?.downcast_ref::<io::Error>()?.get_ref()?;
    cause.downcast_ref::<MethodRefused>().map(MethodRefused::to_string)
}

/// A stream from a server, which fails in place of delivering a request that is not allowed.
pub struct CheckedStream<S> {
    stream: S,
    allowed: AllowedAuth,
    /// The first bytes that were read, up to [`REQUEST_BYTES`].
    start: Vec<u8>,
}

impl<S> CheckedStream<S> {
    pub const fn new(stream: S, allowed: AllowedAuth) -> Self {
        Self { stream, allowed, start: Vec::new() }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CheckedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let missing = REQUEST_BYTES - self.start.len();
        self.start.extend(buffer.filled()[before..].iter().take(missing));
        if let Some(&start) = self.start.first_chunk()
            && let Err(refusal) = self.allowed.check(start)
        {
            buffer.set_filled(before);
            return Poll::Ready(Err(io::Error::other(refusal)));
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CheckedStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl<S: TlsStream + Unpin> TlsStream for CheckedStream<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
    }
}

/// A TLS handshake whose decrypted stream is a [`CheckedStream`].
pub struct CheckedTls<T> {
    pub tls: T,
    pub allowed: AllowedAuth,
}

impl<S, T> TlsConnect<S> for CheckedTls<T>
where
    T: TlsConnect<S>,
    T::Future: Send + 'static,
{
    type Stream = CheckedStream<T::Stream>;
    type Error = T::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Stream, T::Error>> + Send>>;

    fn connect(self, stream: S) -> Self::Future {
        let allowed = self.allowed;
        let handshake = self.tls.connect(stream);
        Box::pin(async move { Ok(CheckedStream::new(handshake.await?, allowed)) })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio_postgres::{Config, NoTls};

    use super::*;

    #[test]
    fn a_list_allows_its_methods_and_a_negated_one_all_others() {
        let allowed = |list| {
            let allowed = AllowedAuth::parse(list).unwrap();
            [0, 3, 5, 10]
                .into_iter()
                .filter(move |&code| allowed.check([b'R', 0, 0, 0, 8, 0, 0, 0, code]).is_ok())
        };
        assert!(allowed("scram-sha-256").eq([10]));
        assert!(allowed("md5,none").eq([0, 5]));
        assert!(allowed("!password,!md5").eq([0, 10]));
        assert!(allowed("!none").eq([3, 5, 10]));
        assert!(allowed("oauth,gss").eq([0; 0]));
        for list in ["md5,!none", "!none,md5", "md5,md5", "md5,", "scram"] {
            assert!(AllowedAuth::parse(list).is_err(), "{list}");
        }
    }

    #[tokio::test]
    async fn no_password_is_sent_even_if_the_request_arrives_a_byte_at_a_time() {
        for (list, is_sent) in [("password", true), ("scram-sha-256", false)] {
            let (ours, theirs) = tokio::io::duplex(1);
            let (mut from_client, mut to_client) = tokio::io::split(theirs);
            let login = async {
                let stream = CheckedStream::new(ours, AllowedAuth::parse(list).unwrap());
                Config::new().user("u").password("hunter2").connect_raw(stream, NoTls).await.err().unwrap()
            };
            let ask_for_password = async {
                to_client.write_all(b"R\0\0\0\x08\0\0\0\x03").await.unwrap();
                to_client.shutdown().await.unwrap();
            };
            let mut received = Vec::new();
            let (error, (), _) =
                tokio::join!(login, ask_for_password, from_client.read_to_end(&mut received));
            assert_eq!(String::from_utf8_lossy(&received).contains("hunter2"), is_sent, "{list}");
            assert_eq!(refusal(&error).is_none(), is_sent, "{error}");
        }
    }
}
