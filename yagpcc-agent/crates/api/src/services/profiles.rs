//! The `yagpcc.ext.v1.Profiles` service.

use std::sync::Arc;

use prost::Message;
use tonic::{Request, Response, Status};
use yagpcc_cluster::{Job, ProfileTarget};
use yagpcc_history::{Effort, HistoryError, StoredProfile};
use yagpcc_model::{QueryKey, SessionKey};
use yagpcc_proto::ext::v1::{
    self as ext, profiles_server::Profiles, start_profile_request::Target as Wanted,
};
use yagpcc_target::profile::Stacks;

use super::audit::audited;
use crate::{
    api::Api,
    requests::{
        NO_SUCH_SESSION, Reply, enum_value, history_refusal, query_key, refuse_ambiguous, session_key,
    },
};

/// A file is streamed in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;

/// Checks a number of a request, in which 0 stands for the default.
fn within(name: &str, given: u32, default: u32, max: u32) -> Result<u32, Status> {
    match given {
        0 => Ok(default),
        _ if given <= max => Ok(given),
        _ => Err(Status::invalid_argument(format!("{name} is {max} at most"))),
    }
}

fn title(profile: &ext::Profile) -> String {
    match profile.request.as_ref().and_then(|request| request.target) {
        Some(Wanted::QueryKey(key)) => {
            format!("Query {}", SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt))
        }
        Some(Wanted::SessionKey(key)) => format!("Session {}", key.sess_id),
        Some(Wanted::QueryId(id)) => format!("Queries with the query_id {id}"),
        None => String::new(),
    }
}

impl Api {
    /// Checks a request, fills in what it leaves out, and starts the profile.
    pub(crate) async fn begin_profile(
        &self,
        mut request: ext::StartProfileRequest,
    ) -> Result<ext::Profile, Status> {
        request.seconds = within("seconds", request.seconds, 10, 300)?;
        request.hertz = within("hertz", request.hertz, 99, 999)?;
        let target = match request.target {
            Some(Wanted::QueryKey(key)) => ProfileTarget::Query(query_key(Some(key))?),
            Some(Wanted::SessionKey(key)) => ProfileTarget::Session(
                session_key(Some(key))?.ok_or_else(|| Status::not_found(NO_SUCH_SESSION))?,
            ),
            Some(Wanted::QueryId(id)) => ProfileTarget::Shape(id),
            None => {
                return Err(Status::invalid_argument(
                    "a profile needs a query_key, a session_key or a query_id",
                ));
            }
        };
        let master = self.master()?;
        self.collector.refresh().await;
        if let ProfileTarget::Query(QueryKey { session, .. }) | ProfileTarget::Session(session) = target {
            refuse_ambiguous(&self.store.read(), session)?;
        }
        let target = target.resolve(&self.store.read())?;
        request.target = Some(match target {
            ProfileTarget::Query(key) => Wanted::QueryKey(yagpcc_wire::key(key)),
            ProfileTarget::Session(key) => Wanted::SessionKey(yagpcc_wire::session_key(key)),
            ProfileTarget::Shape(id) => Wanted::QueryId(id),
        });
        Ok(master.profiles.start(master, target, &request)?.status())
    }

    pub(crate) fn job(&self, id: u64) -> Result<Arc<Job>, Status> {
        self.master()?.profiles.get(id)
    }

    /// Finds a profile in memory, or else among those that rules have left in history.
    async fn find_profile(&self, id: u64) -> Result<FoundProfile, Status> {
        let not_in_memory = match self.job(id) {
            Ok(job) => return Ok(FoundProfile::InMemory(job)),
            Err(status) => status,
        };
        match self.history.read(Effort::LookUp, move |reader| reader.rule_profile(id)).await {
            Ok(Some(stored)) => Ok(FoundProfile::Stored(stored)),
            Ok(None) | Err(HistoryError::Refused(_)) => Err(not_in_memory),
            Err(error) => Err(history_refusal(&error)),
        }
    }

    /// Exports a finished profile as one file.
    pub async fn profile_file(&self, request: ext::ExportProfileRequest) -> Result<Vec<u8>, Status> {
        let found = self.find_profile(request.id).await?;
        let format = enum_value(request.format, "ProfileFormat")?;
        let export = move || match &found {
            FoundProfile::InMemory(job) => {
                let stacks = job
                    .stacks
                    .get()
                    .ok_or_else(|| Status::failed_precondition("the profile is still running"))?;
                export(&job.status(), stacks, format, request.per_segment)
            }
            FoundProfile::Stored(stored) => {
                let stacks = Stacks::unpack(&stored.stacks).map_err(|_| damaged())?;
                export(&found.status()?, &stacks, format, request.per_segment)
            }
        };
        tokio::task::spawn_blocking(export).await.map_err(|error| Status::internal(error.to_string()))?
    }
}

enum FoundProfile {
    InMemory(Arc<Job>),
    Stored(StoredProfile),
}

impl FoundProfile {
    fn status(&self) -> Result<ext::Profile, Status> {
        match self {
            Self::InMemory(job) => Ok(job.status()),
            Self::Stored(stored) => ext::Profile::decode(&*stored.summary).map_err(|_| damaged()),
        }
    }
}

fn damaged() -> Status {
    Status::data_loss("that profile's row in history is damaged")
}

fn export(
    profile: &ext::Profile,
    stacks: &Stacks,
    format: ext::ProfileFormat,
    per_segment: bool,
) -> Result<Vec<u8>, Status> {
    if profile.on_cpu_samples + profile.off_cpu_samples == 0 {
        return Err(Status::failed_precondition(
            "the profile has no samples: its target did not run meanwhile",
        ));
    }
    let hertz = profile.request.as_ref().map_or(0, |request| request.hertz);
    let without = if profile.missing_hosts.is_empty() { "" } else { ", without " };
    let about = format!(
        "{:.1} s at {hertz} Hz{without}{}",
        profile.elapsed_seconds,
        profile.missing_hosts.join(", ")
    );
    Ok(stacks.export(format, per_segment, hertz, [title(profile), about])?)
}

#[tonic::async_trait]
impl Profiles for Api {
    type ExportProfileStream = tokio_stream::Iter<std::vec::IntoIter<Result<ext::ProfilePiece, Status>>>;

    async fn start_profile(&self, request: Request<ext::StartProfileRequest>) -> Reply<ext::Profile> {
        let started = self.begin_profile(request.get_ref().clone()).await;
        let what = started.as_ref().map_or_else(
            |_| "a profile".into(),
            |profile| format!("a profile of {}", title(profile).to_lowercase()),
        );
        audited(&request, &what, started)
    }

    async fn get_profile(&self, request: Request<ext::ProfileRequest>) -> Reply<ext::Profile> {
        Ok(Response::new(self.find_profile(request.get_ref().id).await?.status()?))
    }

    async fn stop_profile(&self, request: Request<ext::ProfileRequest>) -> Reply<ext::Profile> {
        let job = self.job(request.get_ref().id)?;
        job.stop();
        Ok(Response::new(job.status()))
    }

    async fn list_profiles(&self, _: Request<ext::ListProfilesRequest>) -> Reply<ext::ListProfilesResponse> {
        let brief = |job: Arc<Job>| ext::Profile {
            hosts: Vec::new(),
            hot_spots: Vec::new(),
            calls: Vec::new(),
            files: Vec::new(),
            ..job.status()
        };
        Ok(Response::new(ext::ListProfilesResponse {
            profiles: self.master()?.profiles.all().into_iter().map(brief).collect(),
        }))
    }

    async fn export_profile(
        &self,
        request: Request<ext::ExportProfileRequest>,
    ) -> Reply<Self::ExportProfileStream> {
        let file = self.profile_file(request.into_inner()).await?;
        let pieces: Vec<_> =
            file.chunks(PIECE_BYTES).map(|data| Ok(ext::ProfilePiece { data: data.into() })).collect();
        Ok(Response::new(tokio_stream::iter(pieces)))
    }
}
