//! An accepted connection that its listener's [`Limit`] can close, and what its requests know of it.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
    time::{Sleep, sleep},
};
use tonic::{
    Request,
    transport::server::{Connected, TlsConnectInfo},
};

use crate::limit::{Close, ConnectionId, FIRST_REQUEST_WITHIN, Limit, Origin, Standing};

/// What a listener accepts.
pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {
    fn origin(&self) -> io::Result<Origin>;
}

impl Socket for TcpStream {
    fn origin(&self) -> io::Result<Origin> {
        self.peer_addr().map(Origin::Remote)
    }
}

impl Socket for UnixStream {
    fn origin(&self) -> io::Result<Origin> {
        let credentials = self.peer_cred()?;
        Ok(Origin::Local { uid: credentials.uid(), pid: credentials.pid().unwrap_or(0) })
    }
}

/// The connection that a request came on. Every request has one among its extensions.
#[derive(Clone)]
pub struct Peer {
    origin: Origin,
    id: ConnectionId,
    limit: Arc<Limit>,
}

impl Peer {
    pub fn origin<T>(request: &Request<T>) -> Option<Origin> {
        request.extensions().get::<Self>().map(|peer| peer.origin)
    }

    /// The client's own certificate, which TLS has checked.
    pub fn certificate<T>(request: &Request<T>) -> Option<CertificateDer<'static>> {
        request.extensions().get::<TlsConnectInfo<Self>>()?.peer_certs()?.first().cloned()
    }

    /// Lets the request's connection stay, however long it is idle. It gives no later request any right.
    pub fn note_authenticated<T>(request: &Request<T>) {
        if let Some(peer) = request.extensions().get::<Self>() {
            peer.limit.raise(peer.id, Standing::Authenticated);
        }
    }

    pub(super) fn note_request(&self) {
        self.limit.raise(self.id, Standing::Anonymous);
    }
}

struct Shared<S> {
    /// `None` once the limit has closed it.
    socket: Option<S>,
    /// The task that serves the connection, which does both its reading and its writing.
    task: Waker,
}

impl<S: Send> Close for Mutex<Shared<S>> {
    /// The descriptor is closed here and not by the task, so that a flood cannot outrun the limit.
    fn close(&self) {
        let mut shared = self.lock();
        shared.socket = None;
        shared.task.wake_by_ref();
    }
}

pub struct Connection<S> {
    shared: Arc<Mutex<Shared<S>>>,
    peer: Peer,
    /// When its first request is due. `None` once that time has passed.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S: Socket> Connection<S> {
    pub fn admit(socket: S, limit: &Arc<Limit>) -> io::Result<Self> {
        let origin = socket.origin()?;
        let shared = Arc::new(Mutex::new(Shared { socket: Some(socket), task: Waker::noop().clone() }));
        let id = limit.admit(origin, Arc::<Mutex<Shared<S>>>::downgrade(&shared));
        // The kernel has authenticated these two already.
        if matches!(origin, Origin::Local { uid, .. } if uid == 0 || uid == nix::unistd::geteuid().as_raw()) {
            limit.raise(id, Standing::Authenticated);
        }
        let peer = Peer { origin, id, limit: Arc::clone(limit) };
        Ok(Self { shared, peer, deadline: Some(Box::pin(sleep(FIRST_REQUEST_WITHIN))) })
    }

    /// Polls an operation on the socket, and fails if that has been closed.
    fn poll_socket<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(cx).is_ready()) {
            self.deadline = None;
            self.peer.limit.close_if_silent(self.peer.id);
        }
        let mut shared = self.shared.lock();
        shared.task.clone_from(cx.waker());
        match &mut shared.socket {
            Some(socket) => operation(Pin::new(socket), cx),
            None => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
        }
    }
}

impl<S> Drop for Connection<S> {
    fn drop(&mut self) {
        self.peer.limit.release(self.peer.id);
    }
}

impl<S> Connected for Connection<S> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl<S: Socket> AsyncRead for Connection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_socket(cx, |socket, cx| socket.poll_read(cx, buffer))
    }
}

impl<S: Socket> AsyncWrite for Connection<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_socket(cx, |socket, cx| socket.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_socket(cx, |socket, cx| socket.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_socket(cx, S::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_socket(cx, S::poll_shutdown)
    }
}
