//! `yagpcc profile`: starts a profile, follows it, and writes its file.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use clap::{ArgGroup, Args};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};
use yagpcc_model::QueryKey;
use yagpcc_present::{profile, text::one_line};
use yagpcc_proto::{
    SessionKey,
    ext::v1::{
        self as ext, Profile, ProfileFormat, ProfileRequest, ProfileState, profiles_client::ProfilesClient,
        start_profile_request::Target,
    },
};

use crate::{
    actions::parse_session,
    client::{AgentChannel, ClientArgs, rpc_error},
    exit::FailureKind,
    output::{Format, print_json, print_line, print_rows},
    query_id::parse_query_id,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a call may take. Making a large profile's file takes a while.
const CALL_TIMEOUT: Duration = Duration::from_mins(1);

const EXAMPLES: &str = "\
Examples:
  yagpcc profile 1772400000-4242-7
  yagpcc profile 0-4242-7 --seconds 30 --syscalls --per-segment --output slow.svg
  yagpcc profile --query-id 8121740950219573 --output shape.pb.gz

Ctrl-C ends it early, and still writes the file.";

#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("target").required(true))]
pub struct ProfileArgs {
    /// TMID-SSID-CCNT of a running statement, as `yagpcc queries` prints it; TMID may be 0
    #[arg(group = "target")]
    key: Option<QueryKey>,
    /// Whatever this session runs
    #[arg(long, group = "target", value_name = "ID", value_parser = parse_session)]
    session: Option<SessionKey>,
    /// Every statement of this shape that is found running
    #[arg(long, group = "target", value_name = "ID", allow_negative_numbers = true, value_parser = parse_query_id)]
    query_id: Option<u64>,
    /// Take no new one, but write the one that a rule has taken, as `yagpcc query` names it
    #[arg(long, group = "target", conflicts_with_all = ["seconds", "hertz", "syscalls", "group"])]
    id: Option<u64>,
    /// For this long, unless the statement ends first
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=300))]
    seconds: u32,
    /// Samples per second of each process
    #[arg(long, default_value_t = 99, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=999))]
    hertz: u32,
    /// Also trace its system calls, which slows a statement that makes many
    #[arg(long)]
    syscalls: bool,
    /// Only on this group's hosts [default: on all]
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Start each stack with its segment and slice
    #[arg(long)]
    per_segment: bool,
    /// A flame graph (.svg), folded stacks (.folded) or pprof (.pb.gz) [default: profile-ID.svg]
    #[arg(long, short, value_name = "FILE", value_parser = parse_output)]
    output: Option<OutputFile>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone)]
struct OutputFile {
    path: PathBuf,
    format: ProfileFormat,
}

fn parse_output(name: &str) -> Result<OutputFile, &'static str> {
    let format = profile::FORMATS.into_iter().find(|(ending, _)| name.to_lowercase().ends_with(ending));
    format
        .map(|(_, format)| OutputFile { path: name.into(), format })
        .ok_or("its ending says what to write: .svg, .folded or .pb.gz")
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}", path.display(), error.kind())
}

/// The end of a line of progress. A log gets a new line only when this changes.
fn host_states(progress: &str) -> Option<&str> {
    progress.split_once("hosts").map(|(_, states)| states)
}

/// Starts a profile, or finds the one with that `id`, and shows its progress until it is over. The first signal stops the
/// profile early, and a second gives up waiting for it.
async fn follow(
    client: &mut ProfilesClient<AgentChannel>,
    id: Option<u64>,
    request: ext::StartProfileRequest,
) -> Result<Profile> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let started = match id {
        Some(id) => client.get_profile(ProfileRequest { id }).await,
        None => client.start_profile(request).await,
    };
    let started = started.map_err(|status| match status.code() {
        tonic::Code::FailedPrecondition => FailureKind::NoTarget.error(status.message()),
        _ => rpc_error(status),
    });
    let mut status = started?.into_inner();
    let handle = ProfileRequest { id: status.id };
    let is_terminal = io::stderr().is_terminal();
    let mut is_stopping = false;
    let mut shown = String::new();
    while !profile::is_over(&status) {
        let line = profile::progress(&status);
        if is_terminal {
            eprint!("\r{line}\x1b[K");
        } else if host_states(&line) != host_states(&shown) {
            eprintln!("{line}");
        }
        shown = line;
        let signalled = async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        };
        let reply = match tokio::time::timeout(POLL_INTERVAL, signalled).await {
            Ok(()) if is_stopping => {
                bail!("interrupted; the hosts have been told to stop")
            }
            Ok(()) => {
                is_stopping = true;
                client.stop_profile(handle).await
            }
            Err(_) => client.get_profile(handle).await,
        };
        status = reply.map_err(rpc_error)?.into_inner();
    }
    if is_terminal {
        eprint!("\r\x1b[K");
    }
    Ok(status)
}

fn print_profile(status: &Profile, format: Format) -> Result<()> {
    if format == Format::Json {
        return print_json("yagpcc.ext.v1.Profile", status);
    }
    if format == Format::Table {
        print_line(&profile::summary(status))?;
    }
    for (index, table) in profile::tables(status).enumerate() {
        match format {
            Format::Table => print_line(&format!("\n{}:", table.title))?,
            _ if index != 0 => print_line("")?,
            _ => {}
        }
        print_rows(format, &table.header, &table.rows)?;
    }
    Ok(())
}

pub async fn run(options: ProfileArgs) -> Result<()> {
    let key = options.key.map(|key| Target::QueryKey(yagpcc_wire::key(key)));
    let session = options.session.map(Target::SessionKey);
    let request = ext::StartProfileRequest {
        target: key.or(session).or(options.query_id.map(Target::QueryId)),
        seconds: options.seconds,
        hertz: options.hertz,
        syscalls: options.syscalls,
        host_group: options.group.unwrap_or_default(),
    };
    // A file that cannot be written should be refused before the wait, and an old one kept if the profile fails.
    let wanted =
        std::path::absolute(options.output.as_ref().map_or(Path::new("profile.svg"), |output| &output.path))?;
    let mut file = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
        .tempfile_in(wanted.parent().unwrap_or(&wanted))
        .map_err(|error| cannot_write(&wanted, &error))?;
    let mut client = ProfilesClient::new(options.client.connect_with_timeout(CALL_TIMEOUT).await?);
    let status = follow(&mut client, options.id, request).await?;
    let problems: Vec<_> = profile::problems(&status).collect();
    if status.state() == ProfileState::Failed {
        bail!("no host could take the profile. {}", problems.join("; "));
    }
    for problem in &problems {
        eprintln!("yagpcc: {}", one_line(problem));
    }

    let OutputFile { path, format } = options.output.unwrap_or_else(|| OutputFile {
        path: format!("profile-{}.svg", status.id).into(),
        format: ProfileFormat::Svg,
    });
    let request =
        ext::ExportProfileRequest { id: status.id, format: format.into(), per_segment: options.per_segment };
    let mut pieces = client.export_profile(request).await.map_err(rpc_error)?.into_inner();
    while let Some(piece) = pieces.message().await.map_err(rpc_error)? {
        file.write_all(&piece.data).map_err(|error| cannot_write(&path, &error))?;
    }
    NamedTempFile::persist(file, &path).map_err(|failure| cannot_write(&path, &failure.error))?;
    print_profile(&status, options.client.format)?;
    eprintln!("Wrote {}", one_line(&path.to_string_lossy()));
    Ok(())
}
