//! Drives the rules: has them look at the sessions twice a second, and carries out what they order.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;
use tokio::{
    task::{JoinSet, block_in_place, spawn_blocking},
    time::{sleep, timeout},
};
use tonic::{Code, Status};
use yagpcc_cluster::Job;
use yagpcc_history::StoredProfile;
use yagpcc_model::Timestamp;
use yagpcc_proto::ext::v1::{ProfileState, StartProfileRequest, start_profile_request::Target};
use yagpcc_rules::{Action, Order, Refusal, WantedReadings};

use crate::{
    actions::{self, NotDone},
    api::Api,
};

const REVIEW_EVERY: Duration = Duration::from_millis(500);
/// The time that a poll which has been asked for gets, before the rules look again.
const READING_TIME: Duration = Duration::from_millis(150);
/// However many figures are close to a threshold, readings are asked for no more often than this.
const MIN_TIME_BETWEEN_EXTRA_READINGS: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_millis(500);

const MAX_PROFILE_SECONDS: u32 = 60;
const MAX_NAMED_HOSTS: usize = 3;
const PROFILE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Enforces the rules for as long as it is polled. Only a master does, and only on the servers of its own host.
pub async fn enforce_rules(api: &Arc<Api>) -> Infallible {
    if api.master().is_err() {
        return std::future::pending().await;
    }
    // On a task of its own, a long look at many sessions holds up nothing that is polled together with this.
    let mut tasks = JoinSet::new();
    tasks.spawn(review_for_ever(Arc::clone(api)));
    save_for_ever(api).await
}

async fn review_for_ever(api: Arc<Api>) {
    let mut actions = JoinSet::new();
    let mut last_extra_reading: Option<Instant> = None;
    loop {
        let review = api.rules.review(&api.store, Timestamp::now());
        for order in review.orders {
            actions.spawn(carry_out(Arc::clone(&api), order));
        }
        while actions.try_join_next().is_some() {}

        let is_wanted = review.wanted.statements || !review.wanted.polls.is_empty();
        if is_wanted
            && last_extra_reading.is_none_or(|last| last.elapsed() >= MIN_TIME_BETWEEN_EXTRA_READINGS)
        {
            last_extra_reading = Some(Instant::now());
            take_readings(&api, &review.wanted).await;
        } else {
            sleep(REVIEW_EVERY).await;
        }
    }
}

/// Reads figures ahead of their turn. Among many sessions that turn can be over 2 s away.
async fn take_readings(api: &Api, wanted: &WantedReadings) {
    for &postmaster in &wanted.polls {
        api.catalog.poll_now(postmaster);
    }
    if wanted.statements {
        // A collector that is busy must not hold up the rules that need no new reading.
        let _ = timeout(REVIEW_EVERY, api.collector.refresh()).await;
    }
    if !wanted.polls.is_empty() {
        sleep(READING_TIME).await;
    }
}

async fn save_for_ever(api: &Api) -> Infallible {
    loop {
        sleep(SAVE_EVERY).await;
        if api.rules.is_unsaved() {
            let rules = Arc::clone(&api.rules);
            // It fails only if the runtime is shutting down, and the rules are saved then too.
            let _ = spawn_blocking(move || rules.save()).await;
        }
    }
}

fn refusal_of(status: &Status) -> Refusal {
    match status.code() {
        Code::Unavailable | Code::ResourceExhausted => Refusal::Unavailable(status.message().into()),
        _ => Refusal::Failed(status.message().into()),
    }
}

async fn carry_out(api: Arc<Api>, order: Order) {
    let key = order.hit.key;
    let expected = Some(order.expected);
    let result = match &order.rule.action {
        Action::Cancel => actions::cancel(&api, key, expected).await,
        Action::Move(group) => actions::move_query(&api, key, group, expected).await,
        Action::Terminate => terminate(&api, &order).await,
        Action::Profile => return profile(&api, order).await,
        Action::Notify => Ok(()),
    };
    let result = result.map_err(|not_done| match not_done {
        NotDone::Missed(_) => Refusal::Gone,
        NotDone::Unfit(why) => Refusal::Failed(why),
        NotDone::Failed(status) => refusal_of(&status),
    });
    api.rules.settle(&order, result);
}

async fn terminate(api: &Api, order: &Order) -> Result<(), NotDone> {
    let key = order.hit.key;
    // The statements of one string have one `query_start`, so only the agent can tell that the next has begun.
    if order.expected.query_start.is_some() {
        api.collector.refresh().await;
        if !api.store.read().is_running(key) {
            return Err(NotDone::not_running(key));
        }
    }
    actions::terminate(api, Some(key.session), Some(order.expected)).await
}

/// Profiles a statement while the rule's conditions hold, and stores the result.
async fn profile(api: &Api, mut order: Order) {
    let job = match start_profile(api, &order).await {
        Ok(job) => job,
        Err(refusal) => return api.rules.settle(&order, Err(refusal)),
    };
    order.hit.profile_id = job.id;
    api.rules.settle(&order, Ok(()));
    let stacks = loop {
        if let Some(stacks) = job.stacks.get() {
            break stacks;
        }
        if !api.rules.still_holds(&order) {
            job.stop();
        }
        sleep(PROFILE_CHECK_INTERVAL).await;
    };
    match block_in_place(|| stacks.pack()) {
        Ok(stacks) => api.history.add_rule_profile(StoredProfile {
            id: job.id,
            key: order.hit.key,
            ended: Timestamp::now(),
            summary: job.status().encode_to_vec(),
            stacks,
        }),
        Err(error) => tracing::warn!("cannot keep the profile of query {}: {error}", order.hit.key),
    }
    api.rules.end_profile(&order);
}

/// Starts a profile, and waits until it is known whether some host takes it.
async fn start_profile(api: &Api, order: &Order) -> Result<Arc<Job>, Refusal> {
    let request = StartProfileRequest {
        target: Some(Target::QueryKey(yagpcc_wire::key(order.hit.key))),
        seconds: MAX_PROFILE_SECONDS,
        ..StartProfileRequest::default()
    };
    let started = api.begin_profile(request).await.and_then(|started| api.job(started.id));
    let job = started.map_err(|status| match status.code() {
        Code::NotFound | Code::FailedPrecondition => Refusal::Gone,
        _ => refusal_of(&status),
    })?;
    loop {
        let status = job.status();
        if status.hosts.iter().any(|host| matches!(host.state(), ProfileState::Running | ProfileState::Done))
        {
            return Ok(job);
        }
        if job.stacks.get().is_some() {
            let errors = status.hosts.iter().map(|host| format!("on {}, {}", host.name, host.error));
            return Err(Refusal::Failed(errors.take(MAX_NAMED_HOSTS).collect::<Vec<_>>().join("; ")));
        }
        sleep(PROFILE_CHECK_INTERVAL).await;
    }
}
