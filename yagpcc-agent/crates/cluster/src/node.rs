//! An agent's part in its cluster, for code that serves either part.

use std::sync::Arc;

use yagpcc_host::LocalHost;
use yagpcc_proto::ext::v1::ClusterStatus;

use crate::{
    master::Master,
    segment::{Link, SegmentHost},
};

/// This agent's part in its cluster. A lone agent is a master that nobody has joined.
#[derive(Clone)]
pub enum ClusterNode {
    Master(Arc<Master>),
    Segment(Arc<Link<SegmentHost>>),
}

impl ClusterNode {
    /// The reader of this host's resources and processes.
    pub fn local_host(&self) -> &Arc<LocalHost> {
        match self {
            Self::Master(master) => &master.local_host,
            Self::Segment(link) => &link.local.local_host,
        }
    }

    /// Describes the cluster as this agent sees it, for `yagpcc cluster`.
    pub fn status(&self) -> ClusterStatus {
        match self {
            Self::Master(master) => master.status(),
            Self::Segment(link) => link.status(),
        }
    }
}
