//! `ListDatabases` and `GetGPExtensions`, against the catalog.

use yagpcc_proto::{DatabaseExtensionsInfo, GetGpExtensionsReq, ListDatabasesReq};
use yagpcc_tests::{Agent, Postgres, eventually, unprivileged_user};

use crate::{
    rig::{Level, Rig, Setup},
    turns::together,
};

const EXTENSIONS: &str = "\
    select extname, rolname, nspname, extrelocatable::text, extversion from pg_extension \
    join pg_roles r on r.oid = extowner join pg_namespace n on n.oid = extnamespace order by 1";

fn extensions(agent: &Agent, name: &str) -> Vec<DatabaseExtensionsInfo> {
    let request = GetGpExtensionsReq { database_name: name.into() };
    agent.call(agent.info().get_gp_extensions(request)).unwrap().databases
}

/// Checks that the agent has exactly these databases, each with the extensions that its catalog has.
pub fn compare_with_catalog(rig: &Rig, names: &[&str]) {
    let listed = rig.agent.call(rig.agent.info().list_databases(ListDatabasesReq {})).unwrap();
    assert_eq!(listed.databases.iter().map(|it| &*it.name).collect::<Vec<_>>(), names);
    let all = extensions(&rig.agent, "");
    assert_eq!(all.len(), names.len());
    for (database, name) in all.into_iter().zip(names) {
        assert_eq!((&*database.database_name, &*database.error), (*name, ""));
        let ours = database.extensions.into_iter();
        let ours =
            ours.map(|it| vec![it.name, it.owner, it.namespace, it.relocatable.to_string(), it.version]);
        let theirs = rig.server.try_connect("postgres", name).unwrap().run(EXTENSIONS).rows;
        assert_eq!(ours.collect::<Vec<_>>(), theirs);
    }
}

fn agent_logins(server: &Postgres) -> usize {
    server.log().lines().filter(|line| line.contains("authorized") && line.contains("=yagpcc")).count()
}

#[test]
fn extensions_are_the_catalogs_and_reading_them_holds_no_database() {
    const ODD: &str = "host=x 'é";
    let _turn = together();
    let rig =
        Setup { major: 15, level: Level::Procfs }.start(&["log_connections = on", "log_statement = all"]);
    let mut admin = rig.server.connect_quietly();
    admin.run(&format!("create database \"{ODD}\""));
    // With a role named after the server's owner, the agent's first try to log in succeeds.
    admin.run(&format!("create role {} superuser login", unprivileged_user().name));
    admin.run("create database closed allow_connections false");
    rig.server
        .try_connect("postgres", ODD)
        .unwrap()
        .run("create schema \"s é\"; create extension pg_trgm schema \"s é\"");

    let logged_before = rig.server.log().len();
    compare_with_catalog(&rig, &[ODD, "postgres"]);
    let logins = agent_logins(&rig.server);
    assert_eq!(extensions(&rig.agent, ODD)[0].extensions.len(), 2);
    assert_eq!([extensions(&rig.agent, "closed"), extensions(&rig.agent, "template1")], [[], []]);
    assert!(logins > 0 && agent_logins(&rig.server) == logins, "a second call logs in again");
    let log = &rig.server.log()[logged_before..];
    assert!(
        !["ERROR", "FATAL", "has_database_privilege", "pg_get_userbyid"].iter().any(|it| log.contains(it)),
        "{log}"
    );
    admin.run(&format!("drop database \"{ODD}\""));

    // A locked catalog fails its own database, and keeps no backend of the agent's waiting there.
    admin.run("create database locked");
    let mut holder = rig.server.try_connect("postgres", "locked").unwrap();
    holder.run("begin; lock pg_extension");
    let all = extensions(&rig.agent, "");
    assert!(all[0].error.contains("lock timeout") && all[1].extensions.len() == 1, "{all:?}");
    let backends = "select count(*) from pg_stat_activity where datname = 'locked'";
    eventually("the agent to leave", || (admin.value::<i32>(backends) == 1).then_some(()));
}
