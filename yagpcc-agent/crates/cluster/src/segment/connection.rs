//! Connects to a master, and puts a time limit on each call to it.

use std::{error::Error, time::Duration};

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Response, Status, Streaming,
    service::interceptor::InterceptedService,
    transport::{self, Channel, Endpoint},
};
use yagpcc_net::{Bearer, root_cause};
use yagpcc_proto::cluster::v1::{self as proto, master_client};

use crate::protocol::MAX_MESSAGE_BYTES;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The time limit of a call that the master answers at once, such as a heartbeat.
pub const PROMPT_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// The time limit of a call whose answer the master may hold back. It exceeds the longest back-off.
pub const DELAYED_ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub type MasterClient = master_client::MasterClient<InterceptedService<Channel, Bearer>>;

/// Why a master cannot be reached or has been lost, in words for the user.
pub struct LinkError(pub String);

impl From<Status> for LinkError {
    fn from(status: Status) -> Self {
        Self(status.source().map_or_else(|| status.message().into(), root_cause))
    }
}

impl From<transport::Error> for LinkError {
    fn from(error: transport::Error) -> Self {
        Self(root_cause(&error))
    }
}

/// Awaits a call to the master for at most `limit`.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, impl Into<LinkError>>>,
) -> Result<T, LinkError> {
    match timeout(limit, call).await {
        Ok(answer) => answer.map_err(Into::into),
        Err(_) => Err(LinkError("it does not answer".into())),
    }
}

/// Where a master listens, and the token to show it.
#[derive(Clone)]
pub struct MasterAddress {
    /// The address as the user wrote it, for messages.
    pub name: String,
    pub endpoint: Endpoint,
    pub bearer: Bearer,
}

impl MasterAddress {
    pub(super) async fn connect(&self) -> Result<MasterClient, LinkError> {
        let channel = within(CONNECT_TIMEOUT, self.endpoint.connect()).await?;
        let client = master_client::MasterClient::with_interceptor(channel, self.bearer.clone());
        Ok(client.max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Tells whether this master answers, and says that it is beside a running coordinator.
    pub(super) async fn has_coordinator(&self) -> bool {
        let Ok(mut client) = self.connect().await else { return false };
        let description = within(CONNECT_TIMEOUT, client.describe(proto::DescribeRequest {})).await;
        description.is_ok_and(|description| description.get_ref().has_coordinator)
    }
}

/// A stream to the master on which each request gets one reply.
pub struct RequestStream<Request, Reply> {
    requests: mpsc::Sender<Request>,
    replies: Streaming<Reply>,
}

impl<Request, Reply> RequestStream<Request, Reply> {
    pub async fn open<F>(call: impl FnOnce(ReceiverStream<Request>) -> F) -> Result<Self, LinkError>
    where
        F: Future<Output = Result<Response<Streaming<Reply>>, Status>>,
    {
        let (requests, receiver) = mpsc::channel(1);
        let replies = within(PROMPT_ANSWER_TIMEOUT, call(receiver.into())).await?.into_inner();
        Ok(Self { requests, replies })
    }

    /// Sends a request, and waits at most `limit` for its reply.
    pub async fn ask(&mut self, request: Request, limit: Duration) -> Result<Reply, LinkError> {
        // If the stream has ended, reading the reply says why.
        let _ = self.requests.try_send(request);
        let reply = within(limit, self.replies.message()).await?;
        reply.ok_or_else(|| LinkError("it closed the stream".into()))
    }
}
