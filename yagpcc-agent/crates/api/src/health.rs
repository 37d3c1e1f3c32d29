//! Whether the agent is healthy, which `/ping` and gRPC's health service both report.

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tokio_stream::{Stream, StreamExt, wrappers::WatchStream};
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};
use yagpcc_store::SharedStore;

/// The agent is unhealthy if the store cannot be read for this long.
const MAX_LOCKED: Duration = Duration::from_secs(1);
/// The agent is unhealthy if the collector has not reported for this long.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// How often the agent checks itself while a client watches.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long the agent stays after telling its watchers that it stops, so that the message gets out.
const LAST_MESSAGE_TAKES: Duration = Duration::from_millis(200);

pub struct Health {
    store: SharedStore,
    /// Tells the time, which a test moves on.
    clock: fn() -> Instant,
    /// When the agent began to stop.
    shutdown: OnceLock<Instant>,
    /// What the watchers were last told. Each of them holds a receiver.
    status: watch::Sender<ServingStatus>,
    watcher_arrived: Notify,
}

impl Health {
    /// Starts the task that keeps watchers up to date. Call it within the runtime.
    pub fn start(store: SharedStore) -> Arc<Self> {
        Self::start_with_clock(store, Instant::now)
    }

    fn start_with_clock(store: SharedStore, clock: fn() -> Instant) -> Arc<Self> {
        let health = Arc::new(Self {
            store,
            clock,
            shutdown: OnceLock::new(),
            status: watch::Sender::new(ServingStatus::Serving),
            watcher_arrived: Notify::new(),
        });
        tokio::spawn(Arc::clone(&health).check_while_watched());
        health
    }

    /// Answers `/ping` as upstream's health checks expect: `0;` and a text, or `2;` and the status 500.
    pub async fn ping(&self) -> (StatusCode, String) {
        let began = Instant::now();
        match self.check().await {
            Ok(()) => (StatusCode::OK, format!("0; All Ok, took {:?}", began.elapsed())),
            Err(why) => (StatusCode::INTERNAL_SERVER_ERROR, format!("2; Failed: {why}")),
        }
    }

    /// Fails with the reason if the agent is not healthy.
    async fn check(&self) -> Result<(), &'static str> {
        let began = Instant::now();
        loop {
            if self.shutdown.get().is_some() {
                return Err("the agent is stopping");
            }
            let heard =
                self.store.try_read_for(Duration::ZERO).map(|store| store.servers().collector_heard());
            match heard.map(|heard| (self.clock)().duration_since(heard)) {
                Some(silence) if silence > MAX_SILENCE => {
                    return Err("the collector has stopped reporting");
                }
                Some(_) => return Ok(()),
                None if began.elapsed() > MAX_LOCKED => return Err("the store stays locked"),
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
    use std::sync::{
        Barrier,
        atomic::{AtomicU64, Ordering},
    };

    use health_server::Health as _;
    use yagpcc_model::{FinishedQuery, QuerySerial, Report, StoreSubscriber};

    use super::*;

    fn request(service: &str) -> Request<HealthCheckRequest> {
        Request::new(HealthCheckRequest { service: service.into() })
    }

    async fn next(watch: &mut <HealthService as health_server::Health>::WatchStream) -> ServingStatus {
        let message = tokio::time::timeout(Duration::from_secs(30), watch.next()).await;
        message.expect("a status is sent").unwrap().unwrap().status()
    }

    #[tokio::test]
    async fn ping_check_and_watch_follow_one_state() {
        static SECONDS_AHEAD: AtomicU64 = AtomicU64::new(0);
        let clock = || Instant::now() + Duration::from_secs(SECONDS_AHEAD.load(Ordering::Relaxed));
        let health = Health::start_with_clock(SharedStore::new(Duration::ZERO), clock);
        let service = HealthService::new(Arc::clone(&health), vec!["a"]);
        let mut watch = service.watch(request("a")).await.unwrap().into_inner();
        let mut expect = async |status: ServingStatus, ping_says: &str| {
            // The watcher comes first, because a check would bring it up to date.
            assert_eq!(next(&mut watch).await, status);
            assert_eq!(service.check(request("")).await.unwrap().get_ref().status(), status);
            let (code, text) = health.ping().await;
            assert!(format!("{} {text}", code.as_u16()).starts_with(ping_says), "{code} {text}");
        };
        expect(ServingStatus::Serving, "200 0;").await;

        SECONDS_AHEAD.store(MAX_SILENCE.as_secs(), Ordering::Relaxed);
        expect(ServingStatus::NotServing, "500 2; Failed: the collector").await;
        SECONDS_AHEAD.store(0, Ordering::Relaxed);
        expect(ServingStatus::Serving, "200 0;").await;

        health.begin_shutdown();
        expect(ServingStatus::NotServing, "500 2; Failed: the agent is stopping").await;

        assert_eq!(service.check(request("b")).await.unwrap_err().code(), tonic::Code::NotFound);
        let mut unknown = service.watch(request("b")).await.unwrap().into_inner();
        assert_eq!(next(&mut unknown).await, ServingStatus::ServiceUnknown);
    }

    /// Keeps the store locked from one wait at the barrier to the next.
    struct Stuck(Arc<Barrier>);

    impl StoreSubscriber for Stuck {
        fn on_finished(&mut self, _: FinishedQuery, _: QuerySerial) {}

        fn on_batch_end(&mut self) {
            self.0.wait();
            self.0.wait();
        }
    }

    #[tokio::test]
    async fn a_store_that_stays_locked_is_a_failure() {
        let barrier = Arc::new(Barrier::new(2));
        let store = SharedStore::new(Duration::ZERO);
        store.subscribe(Stuck(Arc::clone(&barrier)));
        let health = Health::start(store.clone());
        std::thread::spawn(move || store.apply(Report::HandoverEnded));
        barrier.wait();
        assert_eq!(health.check().await, Err("the store stays locked"));
        barrier.wait();
    }
}
