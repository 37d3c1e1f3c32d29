//! Where instances leave their orders for the hosts, which come to fetch them and to leave their news.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use yagpcc_proto::cluster::v1::{CaptureNews, CaptureOrder};

use super::CaptureWorker;

pub const NEWS_EVERY: Duration = Duration::from_millis(200);
/// Half of what a host waits for an answer.
const IDLE_FOR: Duration = Duration::from_secs(10);

pub struct Posting {
    pub order: CaptureOrder,
    pub hosts: Vec<String>,
    pub news: mpsc::UnboundedSender<(String, CaptureNews)>,
}

/// By instance.
#[derive(Default)]
pub struct Board(watch::Sender<BTreeMap<u64, Posting>>);

fn orders_for(postings: &BTreeMap<u64, Posting>, host: &str) -> Vec<CaptureOrder> {
    postings.values().filter(|it| it.hosts.iter().any(|its| its == host)).map(|it| it.order.clone()).collect()
}

impl Board {
    pub(super) fn post(&self, posting: Posting) {
        self.0.send_modify(|postings| _ = postings.insert(posting.order.instance, posting));
    }

    pub(super) fn withdraw(&self, instance: u64) {
        self.0.send_modify(|postings| _ = postings.remove(&instance));
    }

    pub async fn exchange(&self, host: &str, news: Vec<CaptureNews>) -> Vec<CaptureOrder> {
        if news.is_empty() {
            // Either way, the orders are then what they are.
            let _ = timeout(IDLE_FOR, async {
                self.0.subscribe().wait_for(|all| !orders_for(all, host).is_empty()).await.is_ok()
            })
            .await;
        } else {
            for news in news {
                if let Some(posting) = self.0.borrow().get(&news.instance) {
                    // An instance that has just ended has no use for it.
                    let _ = posting.news.send((host.into(), news));
                }
            }
            sleep(NEWS_EVERY).await;
        }
        orders_for(&self.0.borrow(), host)
    }

    /// The master's own host is one like any other.
    pub async fn serve(&self, host: &str, station: &CaptureWorker) -> Infallible {
        loop {
            station.follow(self.exchange(host, station.news()).await);
        }
    }
}
