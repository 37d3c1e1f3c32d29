//! Whether the agent is healthy, which `/ping` and gRPC's health service both report.

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_stream::{Stream, StreamExt, wrappers::WatchStream};
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};
use yagpcc_store::Store;

const LOCKED_AT_MOST: Duration = Duration::from_secs(1);
const SILENT_AT_MOST: Duration = Duration::from_secs(30);
/// How often the agent checks itself while a client watches.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long the agent stays after telling its watchers that it stops, so that the message gets out.
const LAST_MESSAGE_TAKES: Duration = Duration::from_millis(200);

pub struct Health {
    store: Arc<RwLock<Store>>,
    /// When the agent began to stop.
    shutdown: OnceLock<Instant>,
    /// What the watchers were last told. Each of them holds a receiver.
    status: watch::Sender<ServingStatus>,
    watcher_arrived: Notify,
}

impl Health {
    /// Call it within the runtime. It starts the task that keeps watchers up to date.
    pub fn start(store: Arc<RwLock<Store>>) -> Arc<Self> {
        let health = Arc::new(Self {
            store,
            shutdown: OnceLock::new(),
            status: watch::Sender::new(ServingStatus::Serving),
            watcher_arrived: Notify::new(),
        });
        tokio::spawn(Arc::clone(&health).check_while_watched());
        health
    }

    /// Fails with the reason if the agent is not healthy.
    pub async fn check(&self) -> Result<(), &'static str> {
        let began = Instant::now();
        loop {
            if self.shutdown.get().is_some() {
                return Err("the agent is stopping");
            }
            match self.store.try_read().map(|store| store.collector_heard.elapsed()) {
                Some(silence) if silence > SILENT_AT_MOST => {
                    return Err("the collector has stopped reporting");
                }
                Some(_) => return Ok(()),
                None if began.elapsed() > LOCKED_AT_MOST => return Err("the store stays locked"),
                None => {}
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Tells the watchers of a status, unless it is the one that they have.
    fn publish(&self, status: ServingStatus) {
        self.status.send_if_modified(|published| {
            // A check that began before the shutdown must not undo it.
            let status = if self.shutdown.get().is_some() { ServingStatus::NotServing } else { status };
            std::mem::replace(published, status) != status
        });
    }

    async fn refresh(&self) -> ServingStatus {
        let status =
            if self.check().await.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        self.publish(status);
        status
    }

    async fn check_while_watched(self: Arc<Self>) {
        loop {
            self.watcher_arrived.notified().await;
            while self.status.receiver_count() > 0 {
                sleep(CHECK_EVERY).await;
                self.refresh().await;
            }
        }
    }

    /// Makes every check fail from now on.
    pub fn begin_shutdown(&self) {
        self.shutdown.get_or_init(Instant::now);
        self.publish(ServingStatus::NotServing);
    }

    /// Returns once the watchers have had time to learn of the shutdown.
    pub async fn finish_shutdown(&self) {
        self.begin_shutdown();
        if let Some(began) = self.shutdown.get()
            && self.status.receiver_count() > 0
        {
            sleep(LAST_MESSAGE_TAKES.saturating_sub(began.elapsed())).await;
        }
    }
}

/// `grpc.health.v1.Health`. The services share one store, so they have one status.
pub struct HealthService {
    health: Arc<Health>,
    services: Vec<&'static str>,
}

impl HealthService {
    pub const fn new(health: Arc<Health>, services: Vec<&'static str>) -> Self {
        Self { health, services }
    }

    /// The empty name stands for the whole agent.
    fn is_served(&self, request: &HealthCheckRequest) -> bool {
        request.service.is_empty() || self.services.contains(&&*request.service)
    }
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    type WatchStream = Pin<Box<dyn Stream<Item = Result<HealthCheckResponse, Status>> + Send>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        if !self.is_served(request.get_ref()) {
            return Err(Status::not_found("no service of that name is served"));
        }
        Ok(Response::new(response(self.health.refresh().await)))
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        if !self.is_served(request.get_ref()) {
            // The protocol has the call stay open, in case the service appears.
            let unknown = tokio_stream::once(Ok(response(ServingStatus::ServiceUnknown)));
            return Ok(Response::new(Box::pin(unknown.chain(tokio_stream::pending()))));
        }
        self.health.refresh().await;
        let statuses = WatchStream::new(self.health.status.subscribe());
        self.health.watcher_arrived.notify_one();
        Ok(Response::new(Box::pin(statuses.map(|status| Ok(response(status))))))
    }
}

#[cfg(test)]
mod tests {
    use health_server::Health as _;

    use super::*;
    use crate::ping;

    fn request(service: &str) -> Request<HealthCheckRequest> {
        Request::new(HealthCheckRequest { service: service.into() })
    }

    async fn next(watch: &mut <HealthService as health_server::Health>::WatchStream) -> ServingStatus {
        let message = tokio::time::timeout(Duration::from_secs(30), watch.next()).await;
        message.expect("a status is sent").unwrap().unwrap().status()
    }

    #[tokio::test]
    async fn ping_check_and_watch_follow_one_state() {
        let store = Arc::new(RwLock::new(Store::new(Duration::ZERO)));
        let health = Health::start(Arc::clone(&store));
        let service = HealthService::new(Arc::clone(&health), vec!["a"]);
        let mut watch = service.watch(request("a")).await.unwrap().into_inner();
        let mut expect = async |status: ServingStatus, ping_says: &str| {
            // The watcher comes first, because a check would bring it up to date.
            assert_eq!(next(&mut watch).await, status);
            assert_eq!(service.check(request("")).await.unwrap().get_ref().status(), status);
            let (code, text) = ping::answer(&health).await;
            assert!(format!("{} {text}", code.as_u16()).starts_with(ping_says), "{code} {text}");
        };
        expect(ServingStatus::Serving, "200 0;").await;

        store.write().collector_heard -= SILENT_AT_MOST;
        expect(ServingStatus::NotServing, "500 2; Failed: the collector").await;
        store.write().collector_heard = Instant::now();
        expect(ServingStatus::Serving, "200 0;").await;

        health.begin_shutdown();
        expect(ServingStatus::NotServing, "500 2; Failed: the agent is stopping").await;

        assert_eq!(service.check(request("b")).await.unwrap_err().code(), tonic::Code::NotFound);
        let mut unknown = service.watch(request("b")).await.unwrap().into_inner();
        assert_eq!(next(&mut unknown).await, ServingStatus::ServiceUnknown);
    }

    #[test]
    fn a_store_that_stays_locked_is_a_failure() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let store = Arc::new(RwLock::new(Store::new(Duration::ZERO)));
        let _held = store.write();
        let outcome = runtime.block_on(async { Health::start(Arc::clone(&store)).check().await });
        assert_eq!(outcome, Err("the store stays locked"));
    }
}
