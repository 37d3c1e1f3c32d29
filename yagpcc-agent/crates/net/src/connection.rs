//! An accepted connection that its listener's [`ConnectionLimiter`] can close, and what its requests
//! know of it.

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

use crate::limit::{Close, ConnectionId, ConnectionLimiter, FIRST_REQUEST_TIMEOUT, Origin, TrustLevel};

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
    limiter: Arc<ConnectionLimiter>,
}

impl Peer {
    /// Who is at the other end of the connection that a request came on.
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
            peer.limiter.raise_trust(peer.id, TrustLevel::Authenticated);
        }
    }

    /// Notes that a whole request has arrived, so that the connection is neither silent nor idle.
    pub(super) fn note_request(&self) {
        self.limiter.raise_trust(self.id, TrustLevel::Anonymous);
    }
}

/// A socket that both its serving task and the limiter can reach.
struct SharedSocket<S> {
    /// The socket, or `None` once the limiter has closed it.
    socket: Option<S>,
    /// The task that serves the connection, which does both its reading and its writing.
    task: Waker,
}

impl<S: Send> Close for Mutex<SharedSocket<S>> {
    /// Closes the descriptor here and not in the task, so that a flood cannot outrun the limit.
    fn close(&self) {
        let mut shared = self.lock();
        shared.socket = None;
        shared.task.wake_by_ref();
    }
}

/// An accepted connection. It holds a place in its listener's limiter until it is dropped.
pub struct LimitedConnection<S> {
    shared: Arc<Mutex<SharedSocket<S>>>,
    peer: Peer,
    /// When its first request is due. `None` once that time has passed.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S: Socket> LimitedConnection<S> {
    /// Enters a new connection in the limiter, which may close another to make room.
    pub fn admit(socket: S, limiter: &Arc<ConnectionLimiter>) -> io::Result<Self> {
        let origin = socket.origin()?;
        let shared = Arc::new(Mutex::new(SharedSocket { socket: Some(socket), task: Waker::noop().clone() }));
        let id = limiter.admit(origin, Arc::<Mutex<SharedSocket<S>>>::downgrade(&shared));
        // The kernel has already authenticated root and the agent's own user.
        if matches!(origin, Origin::Local { uid, .. } if uid == 0 || uid == nix::unistd::geteuid().as_raw()) {
            limiter.raise_trust(id, TrustLevel::Authenticated);
        }
        let peer = Peer { origin, id, limiter: Arc::clone(limiter) };
        Ok(Self { shared, peer, deadline: Some(Box::pin(sleep(FIRST_REQUEST_TIMEOUT))) })
    }

    /// Polls an operation on the socket, and fails if that has been closed.
    fn poll_socket<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(cx).is_ready()) {
            self.deadline = None;
            self.peer.limiter.close_if_silent(self.peer.id);
        }
        let mut shared = self.shared.lock();
        shared.task.clone_from(cx.waker());
        match &mut shared.socket {
            Some(socket) => operation(Pin::new(socket), cx),
            None => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
        }
    }
}

impl<S> Drop for LimitedConnection<S> {
    fn drop(&mut self) {
        self.peer.limiter.release(self.peer.id);
    }
}

impl<S> Connected for LimitedConnection<S> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl<S: Socket> AsyncRead for LimitedConnection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_socket(cx, |socket, cx| socket.poll_read(cx, buffer))
    }
}

impl<S: Socket> AsyncWrite for LimitedConnection<S> {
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
