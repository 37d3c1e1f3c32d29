//! Serves the master to the segment agents over gRPC.

use std::{pin::Pin, sync::Arc};

use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};
use yagpcc_net::Peer;
use yagpcc_proto::cluster::v1::{
    CaptureOrders, CaptureRequest, DescribeRequest, Description, Heartbeat, HeartbeatReply, Receipt,
    RegisterRequest, Registration, Report, SurveyOrder, SurveyRequest, TopicRequest, TopicUpdate,
    master_server,
};

use super::agent::Master;

/// The gRPC service that segment agents call.
pub struct MasterService(pub Arc<Master>);

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

impl MasterService {
    /// Answers each message of a stream. The next is read only once the one before has its answer.
    fn answer_each<Q: Send + 'static, A, F>(
        &self,
        request: Request<Streaming<Q>>,
        answer: fn(Arc<Master>, Q) -> F,
    ) -> Response<Answers<A>>
    where
        F: Future<Output = Result<A, Status>> + Send + 'static,
    {
        let master = Arc::clone(&self.0);
        let answers = request.into_inner().then(move |question| {
            let answering = question.map(|question| answer(Arc::clone(&master), question));
            async move { answering?.await }
        });
        Response::new(Box::pin(answers))
    }
}

#[tonic::async_trait]
impl master_server::Master for MasterService {
    type HeartbeatsStream = Answers<HeartbeatReply>;
    type TopicsStream = Answers<TopicUpdate>;
    type ReportsStream = Answers<Receipt>;
    type CapturesStream = Answers<CaptureOrders>;
    type SurveysStream = Answers<SurveyOrder>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Answer<Description> {
        Ok(Response::new(self.0.describe()))
    }

    async fn register(&self, request: Request<RegisterRequest>) -> Answer<Registration> {
        let address = Peer::origin(&request).map(|origin| origin.to_string()).unwrap_or_default();
        self.0.register(request.into_inner(), &address).map(Response::new)
    }

    async fn heartbeats(&self, request: Request<Streaming<Heartbeat>>) -> Answer<Self::HeartbeatsStream> {
        Ok(self.answer_each(request, |master, heartbeat| async move { master.on_heartbeat(heartbeat) }))
    }

    async fn topics(&self, request: Request<Streaming<TopicRequest>>) -> Answer<Self::TopicsStream> {
        Ok(self.answer_each(request, |master, request| async move { master.on_topic_request(request).await }))
    }

    async fn reports(&self, request: Request<Streaming<Report>>) -> Answer<Self::ReportsStream> {
        Ok(self.answer_each(request, |master, report| async move { master.on_report(report).await }))
    }

    async fn captures(&self, request: Request<Streaming<CaptureRequest>>) -> Answer<Self::CapturesStream> {
        Ok(self
            .answer_each(request, |master, request| async move { master.on_capture_request(request).await }))
    }

    async fn surveys(&self, request: Request<Streaming<SurveyRequest>>) -> Answer<Self::SurveysStream> {
        Ok(self
            .answer_each(request, |master, request| async move { master.on_survey_request(request).await }))
    }

    async fn unregister(&self, request: Request<Heartbeat>) -> Answer<HeartbeatReply> {
        self.0.unregister(request.into_inner()).map(Response::new)
    }
}
