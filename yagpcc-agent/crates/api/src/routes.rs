//! The list of services, each with the right that it needs.

use std::{convert::Infallible, sync::Arc};

use tonic::{
    body::Body,
    codegen::{Service, http},
    server::NamedService,
    service::{Routes, RoutesBuilder, interceptor::InterceptedService},
};
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::{Builder as ReflectionBuilder, Error as ReflectionError};
use yagpcc_proto::{
    action_service_server::ActionServiceServer,
    ext::v1::{
        agent_server::AgentServer, cluster_admin_server::ClusterAdminServer, cluster_server::ClusterServer,
        history_server::HistoryServer, profiles_server::ProfilesServer, rules_server::RulesServer,
    },
    get_gp_info_server::GetGpInfoServer,
};

use crate::{api::Api, auth::Right, health::HealthService, requests::MAX_REQUEST_BYTES};

/// The limit for health and reflection, which anyone may call. Their requests hold only a name.
const MAX_OPEN_REQUEST_BYTES: usize = 4 << 10;

/// The services that need a right. Reflection and health learn their names as they are added, so neither
/// can miss one.
pub struct GuardedRoutes {
    api: Arc<Api>,
    builder: RoutesBuilder,
    names: Vec<&'static str>,
}

impl GuardedRoutes {
    /// Adds a service for the callers who have `right`. Each request gets its [`Right`] and its
    /// [`Caller`](crate::Caller) as extensions.
    pub fn add<S>(&mut self, right: Right, service: S)
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        let api = Arc::clone(&self.api);
        self.names.push(S::NAME);
        self.builder
            .add_service(InterceptedService::new(service, move |request| api.access.admit(right, request)));
    }
}

const fn name_of<S: NamedService>(_: &S) -> &'static str {
    S::NAME
}

/// Routes every service: the API's own, those that `add_more` adds, reflection and health.
pub fn all_routes(
    api: &Arc<Api>,
    add_more: impl FnOnce(&mut GuardedRoutes),
) -> Result<Routes, ReflectionError> {
    let mut routes = GuardedRoutes {
        api: Arc::clone(api),
        builder: Routes::builder(),
        names: vec![HealthServer::<HealthService>::NAME],
    };
    macro_rules! service {
        ($server:ident) => {
            $server::from_arc(Arc::clone(api)).max_decoding_message_size(MAX_REQUEST_BYTES)
        };
    }
    routes.add(Right::Read, service!(GetGpInfoServer));
    routes.add(Right::Read, service!(AgentServer));
    routes.add(Right::Read, service!(ClusterServer));
    routes.add(Right::Read, service!(HistoryServer));
    routes.add(Right::Read, service!(RulesServer));
    add_more(&mut routes);
    routes.add(Right::Admin, service!(ClusterAdminServer));
    routes.add(Right::Admin, service!(ProfilesServer));
    routes.add(Right::Admin, service!(ActionServiceServer));
    let GuardedRoutes { mut builder, mut names, .. } = routes;

    let reflection = || {
        let descriptors = ReflectionBuilder::configure()
            .register_encoded_file_descriptor_set(yagpcc_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        names.iter().copied().fold(descriptors, ReflectionBuilder::with_service_name)
    };
    let v1 = reflection().build_v1()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES);
    let v1alpha = reflection().build_v1alpha()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES);
    names.extend([name_of(&v1), name_of(&v1alpha)]);

    let health = HealthServer::new(HealthService::new(Arc::clone(&api.health), names));
    builder.add_service(v1).add_service(v1alpha);
    builder.add_service(health.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES));
    Ok(builder.routes())
}
