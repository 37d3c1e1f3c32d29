//! `ListDatabases` and `GetGPExtensions`, over all the servers on this host that take clients.

use std::sync::Arc;

use prost::Message;
use tonic::Status;
use yagpcc_catalog::{Database, DatabaseExtensions, InstalledExtension, ServerDatabases};
use yagpcc_proto::{
    DatabaseExtensionsInfo, DatabaseInfo, Extension, GetGpExtensionsResponse, ListDatabasesResponse,
};
use yagpcc_wire::{MAX_REPLY_BYTES, time};

use crate::api::Api;

/// A server whose databases have been listed.
struct ListedServer {
    reader: Arc<ServerDatabases>,
    data_directory: String,
    databases: Vec<Database>,
}

#[derive(Default)]
struct ListedServers {
    servers: Vec<ListedServer>,
    /// A sentence for each server whose databases could not be listed.
    errors: Vec<String>,
}

/// Lists each server's databases. Fails if no server answers.
async fn list_servers(api: &Api) -> Result<ListedServers, Status> {
    api.master()?;
    let mut running = api.collector.servers.borrow().clone();
    running.retain(yagpcc_model::ServerInfo::takes_clients);
    running.sort_by(|a, b| a.data_directory.cmp(&b.data_directory));

    let mut listed = ListedServers::default();
    for server in running {
        let Some(reader) = api.catalog.databases(server.pid) else {
            listed.errors.push(format!("the agent has no connection to {}", server.name()));
            continue;
        };
        match reader.list().await {
            Ok(databases) => {
                let data_directory = server.data_directory.display().to_string();
                listed.servers.push(ListedServer { reader, data_directory, databases });
            }
            Err(error) => {
                listed.errors.push(format!("cannot list the databases of {}: {error}", server.name()));
            }
        }
    }
    if listed.servers.is_empty() {
        let why =
            if listed.errors.is_empty() { "no server is running".into() } else { listed.errors.join("; ") };
        return Err(Status::unavailable(why));
    }
    Ok(listed)
}

pub async fn list_databases(api: &Api) -> Result<ListDatabasesResponse, Status> {
    let ListedServers { servers, errors } = list_servers(api).await?;
    let mut databases = Vec::new();
    for server in servers {
        for database in server.databases {
            databases
                .push(DatabaseInfo { name: database.name, data_directory: server.data_directory.clone() });
        }
    }
    databases.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(ListDatabasesResponse { databases, server_errors: errors })
}

fn extension(installed: InstalledExtension) -> Extension {
    Extension {
        name: installed.name,
        owner: installed.owner,
        namespace: installed.schema,
        relocatable: installed.is_relocatable,
        version: installed.version,
    }
}

/// Lists the extensions of the databases with this name, or with an empty one, of all databases.
pub async fn list_extensions(api: &Api, name: &str) -> Result<GetGpExtensionsResponse, Status> {
    let ListedServers { servers, errors } = list_servers(api).await?;
    let mut reply = GetGpExtensionsResponse { databases: Vec::new(), server_errors: errors };
    for mut server in servers {
        server.databases.retain(|database| name.is_empty() || database.name == name);
        let all_read = server.reader.extensions(&server.databases).await;
        for (database, DatabaseExtensions { taken, extensions }) in server.databases.into_iter().zip(all_read)
        {
            let mut info = DatabaseExtensionsInfo {
                database_name: database.name,
                data_directory: server.data_directory.clone(),
                collect_time: Some(time(taken)),
                ..DatabaseExtensionsInfo::default()
            };
            match extensions {
                Ok(installed) => info.extensions = installed.into_iter().map(extension).collect(),
                Err(why) => info.error = why,
            }
            reply.databases.push(info);
        }
    }
    reply.databases.sort_by(|a, b| a.database_name.cmp(&b.database_name));
    if reply.encoded_len() > MAX_REPLY_BYTES {
        return Err(Status::resource_exhausted("the extensions are over 4 MiB; ask for one database_name"));
    }
    Ok(reply)
}
