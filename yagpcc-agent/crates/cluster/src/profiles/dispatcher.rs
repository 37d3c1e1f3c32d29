//! Hands capture orders to the hosts that ask for them, and passes their news back.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use yagpcc_proto::cluster::v1::{CaptureNews, CaptureOrder};

use super::worker::CaptureWorker;

/// How often a host that is capturing sends its news.
pub const NEWS_INTERVAL: Duration = Duration::from_millis(200);

/// How long an idle host's request is held. It is half of what the host waits for an answer.
const MAX_IDLE_WAIT: Duration = Duration::from_secs(10);

/// The news of one capture, with the name of the host that sent it.
pub struct HostNews {
    pub host: String,
    pub news: CaptureNews,
}

/// One attempt's order, the hosts that are to carry it out, and where their news goes.
pub struct Assignment {
    pub order: CaptureOrder,
    pub hosts: Vec<String>,
    pub news: mpsc::UnboundedSender<HostNews>,
}

/// The assignments, by the instance ids of their orders.
type Assignments = BTreeMap<u64, Assignment>;

fn orders_for(assignments: &Assignments, host: &str) -> Vec<CaptureOrder> {
    assignments
        .values()
        .filter(|assignment| assignment.hosts.iter().any(|assigned| assigned == host))
        .map(|assignment| assignment.order.clone())
        .collect()
}

/// The master's list of the captures that hosts should be running.
#[derive(Default)]
pub struct CaptureDispatcher(watch::Sender<Assignments>);

impl CaptureDispatcher {
    /// Adds an assignment, or replaces the one with the same instance id.
    pub(super) fn assign(&self, assignment: Assignment) {
        self.0.send_modify(|assignments| {
            assignments.insert(assignment.order.instance, assignment);
        });
    }

    pub(super) fn withdraw(&self, instance: u64) {
        self.0.send_modify(|assignments| {
            assignments.remove(&instance);
        });
    }

    /// Passes on a host's news, and returns its orders.
    ///
    /// The answer is held back, which sets the host's pace: briefly if it is capturing, and otherwise
    /// until there is an order for it.
    pub async fn exchange(&self, host: &str, news: Vec<CaptureNews>) -> Vec<CaptureOrder> {
        if news.is_empty() {
            // After a timeout the host is told that it has no orders, and asks again.
            let _ = timeout(MAX_IDLE_WAIT, self.wait_for_order(host)).await;
        } else {
            self.forward(host, news);
            sleep(NEWS_INTERVAL).await;
        }
        orders_for(&self.0.borrow(), host)
    }

    async fn wait_for_order(&self, host: &str) {
        // It cannot fail, since `self` holds the sender.
        let _ = self.0.subscribe().wait_for(|assignments| !orders_for(assignments, host).is_empty()).await;
    }

    fn forward(&self, host: &str, all_news: Vec<CaptureNews>) {
        for news in all_news {
            if let Some(assignment) = self.0.borrow().get(&news.instance) {
                // An attempt that has just ended has no use for news.
                let _ = assignment.news.send(HostNews { host: host.into(), news });
            }
        }
    }

    /// Serves the worker on the master's own host, which takes part like any other.
    pub(crate) async fn serve_locally(&self, host: &str, worker: &CaptureWorker) -> Infallible {
        loop {
            let orders = self.exchange(host, worker.take_news()).await;
            worker.apply_orders(orders);
        }
    }
}
