//! The `Cluster` and `ClusterAdmin` services.

use std::{collections::BTreeMap, time::Duration};

use tonic::{Request, Response, Status};
use yagpcc_cluster::SettingsError;
use yagpcc_proto::ext::v1::{
    ClusterStatus, GetClusterRequest, SetSettingsRequest, SetSettingsResponse, StopAgentRequest,
    StopAgentResponse, cluster_admin_server::ClusterAdmin, cluster_server::Cluster,
};

use super::audit::audited;
use crate::{api::Api, requests::Reply};

fn refusal(error: &SettingsError) -> Status {
    match error {
        SettingsError::Read(..) | SettingsError::Write(..) => Status::unavailable(error.to_string()),
        _ => Status::invalid_argument(error.to_string()),
    }
}

#[tonic::async_trait]
impl Cluster for Api {
    async fn get_cluster(&self, _: Request<GetClusterRequest>) -> Reply<ClusterStatus> {
        Ok(Response::new(self.node.status()))
    }
}

#[tonic::async_trait]
impl ClusterAdmin for Api {
    async fn set_settings(&self, request: Request<SetSettingsRequest>) -> Reply<SetSettingsResponse> {
        let SetSettingsRequest { settings, group } = request.get_ref();
        let changed = self
            .master()?
            .change_settings(|old| old.changed(group, settings))
            .map_err(|error| refusal(&error));
        let what =
            format!("setting {:?} for the group {group:?}", settings.iter().collect::<BTreeMap<_, _>>());
        audited(&request, &what, changed.map(|all| SetSettingsResponse { settings: all.shown().collect() }))
    }

    async fn stop_agent(&self, request: Request<StopAgentRequest>) -> Reply<StopAgentResponse> {
        let StopAgentRequest { host, deadline_ms } = request.get_ref();
        let deadline = if *deadline_ms == 0 { None } else { Some(Duration::from_millis(*deadline_ms)) };
        let asked = self.master()?.stop_agent(host, deadline);
        audited(&request, &format!("stopping the agent on {host:?}"), asked.map(|()| StopAgentResponse {}))
    }
}
