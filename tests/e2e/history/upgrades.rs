//! Upgrades that mask what an earlier release stored. Every credential here has the word `canary`.

use std::{collections::BTreeSet, fs, path::Path};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use yagpcc_model::Metric;
use yagpcc_proto::ext::v1::{Group, GroupQueriesRequest, HistoryFilter, ListSessionSnapshotsRequest};
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use super::{calls, list, start, wait_for, with_text};
use crate::{
    rig::{Described, Figures},
    turns::together,
};

const VERSION_3: &[u8] = include_bytes!("../../history/version-3.db");

fn has_canary(directory: &Path) -> bool {
    let mut files =
        fs::read_dir(directory).unwrap().flatten().filter_map(|entry| fs::read(entry.path()).ok());
    files.any(|bytes| bytes.windows(6).any(|window| window == b"canary"))
}

fn wait_for_upgrade(agent: &Agent) {
    eventually("the upgrade", || agent.log().contains("history is upgraded").then_some(()));
}

#[test]
fn a_file_of_version_3_opens_whole_and_masked_on_a_disk_with_no_room_for_a_copy() {
    let _turn = together();
    let disk = tempfile::tempdir().unwrap();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    mount(Some("tmpfs"), disk.path(), Some("tmpfs"), MsFlags::empty(), Some("size=3m")).unwrap();
    // It gets 2 MiB more of texts that no row refers to.
    let path = disk.path().join("history.db");
    fs::write(&path, VERSION_3).unwrap();
    let connection = rusqlite::Connection::open(&path).unwrap();
    let grow = "pragma journal_mode = delete; \
        with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < 200) \
        insert into texts select n, 0, replace(hex(zeroblob(850)), '00', 'canary') from numbers; pragma journal_mode = wal";
    connection.execute_batch(grow).unwrap();
    drop(connection);
    assert!(path.metadata().unwrap().len() > 3 << 19);
    fs::write(disk.path().join("filler"), vec![0; 3 << 20]).unwrap_err();

    // With no room at all it waits, and a kill then does no harm.
    let launch = Launch::watching([], "--collector procfs --history-retention 200y").with("--history", &path);
    let agent = launch.start();
    eventually("the upgrade to fail", || (agent.history_status().failed_writes > 0).then_some(()));
    let launch = agent.stop(Signal::SIGKILL);
    fs::remove_file(disk.path().join("filler")).unwrap();
    let agent = launch.start();
    wait_for_upgrade(&agent);

    assert!(!has_canary(disk.path()));
    assert_eq!(
        ["", "create external table", "pgp_sym_encrypt", "'readable'"].map(|text| calls(&agent, text)),
        [13, 2, 1, 1]
    );
    let plain = agent.query(list(&agent, with_text("'readable'"), "")[0].key()).unwrap().query_stat.unwrap();
    assert!(plain.info().plan_text.contains("Function Scan") && plain.rows() == 1, "{plain:?}");
    assert!(plain.lacks("minor_faults") && plain.lacks("wal_records") && !plain.lacks("rchar"), "{plain:?}");
    let shapes = agent.cli(&["history", "top", "--since", "100y", "--sort", "wal_bytes", "--format", "json"]);
    let shapes = String::from_utf8_lossy(&shapes.stdout);
    assert!(
        shapes.contains("\"rchar\":") && !shapes.contains("\"wal_bytes\":"),
        "no total of it is known: {shapes}"
    );
    assert!(shapes.contains("\"wal_bytes\""), "it is marked as missing: {shapes}");
    let snapshots =
        agent.call(agent.history().list_session_snapshots(ListSessionSnapshotsRequest::default()));
    assert_eq!(snapshots.unwrap().sessions.len(), 3);
    agent.stop(Signal::SIGTERM);
    umount2(disk.path(), MntFlags::MNT_DETACH).unwrap();
}

/// Whether a data file of `texts`, or of its TOAST table, has a credential on any of the warehouse's servers.
fn texts_hold_canary(warehouse: &Postgres) -> bool {
    let files = "select pg_relation_filepath(oid) from pg_class \
        where oid in (select unnest(array[oid, reltoastrelid]) from pg_class where oid = 'yagpcc.texts'::regclass)";
    warehouse.connect().run("checkpoint");
    warehouse.cluster().into_iter().any(|server| {
        let options = if warehouse.segments.is_empty() { "" } else { "-c gp_session_role=utility" };
        let paths = server.connect_with(options).unwrap().run(files).rows;
        let mut contents = paths.iter().map(|row| fs::read(server.data().join(&row[0])).unwrap());
        contents.any(|bytes| bytes.windows(6).any(|window| window == b"canary"))
    })
}

/// Takes a new schema back to each released version, with credentials in it, and has the agent upgrade it.
pub fn check_warehouse_upgrades(warehouse: &Postgres) {
    let rig = start(Some(warehouse), "--history-sessions-every 1s");
    let mut client = rig.server.connect();
    let mut admin = warehouse.connect();
    client.run("select pg_sleep(0.05), 'plain'");
    client.run("select pg_sleep(0.05), 'old'");
    client.start("select 'old'::int");
    client.receive();
    wait_for(&rig.agent, "'old'", 2);
    admin.run("set search_path = yagpcc");
    // An idle session is left out of snapshots.
    let mut busy = rig.server.connect();
    busy.start("select pg_sleep(600)");
    eventually("a snapshot", || (admin.value::<u32>("select count(*) from sessions") > 0).then_some(()));
    admin.run("create view my_texts as select id, text from texts");
    let mut launch = rig.agent.stop(Signal::SIGTERM);

    for version in [2, 1] {
        let later_tables = "select string_agg(relname, ', ') from pg_class join pg_namespace n on n.oid = relnamespace \
            where nspname = 'yagpcc' and relkind = 'r' and relname !~ '^(statements|slices|sessions)(_1_prt|$)|^(texts|yagpcc_schema)$'";
        let later_tables: String = admin.value(later_tables);
        let long_indexes = "select string_agg(indexrelid::regclass::text, ', ') from pg_index \
            where pg_get_indexdef(indexrelid) ~ 'submitted' and indexrelid not in (select inhrelid from pg_inherits)";
        let long_indexes: String = admin.value(long_indexes);
        admin.run(&format!("drop index {long_indexes}; drop table {later_tables}"));
        admin.run(
            "alter table texts drop tier; alter table statements drop later_marks, drop last_ended, drop application, \
               drop client_address, drop role_name, drop resource_queue, drop tags, drop is_costliest, \
               drop plan_tree_id, drop plan_figures_id, drop table_reads_id; \
             insert into texts values (1, '2200-01-01', 'select crypt(''canary'', ''old'')'), \
               (2, '2200-01-01', 'invalid input: \"canary\"'), (3, '2200-01-01', 'select $1 s canary $2'), \
               (4, '2200-01-01', 'an unused canary'), (5, '2200-01-01', 'a deleted canary'); \
             delete from texts where id = 5; update statements set text_id = 1, message_id = 2 where status = 'error'; \
             update sessions set text_id = 3, query_id = 3",
        );
        if version == 1 {
            let times = Metric::ALL[Metric::ProcessTime as usize..].iter();
            let times =
                times.map(|metric| format!("drop {}", metric.column())).collect::<Vec<_>>().join(", ");
            admin.run(&format!(
                "alter table slices {times}; alter table sessions {times}; \
                 alter table statements {times}, drop plan_id, drop plan_text_id, drop analysis_id"
            ));
        }
        admin.run(&format!("update yagpcc_schema set version = {version}"));
        assert!(texts_hold_canary(warehouse));

        let agent = launch.start();
        wait_for_upgrade(&agent);
        assert!(!texts_hold_canary(warehouse), "version {version}");
        assert_eq!(admin.value::<u32>("select version from yagpcc_schema"), 7);
        let old_ids = "select count(*) from (select id from my_texts union all select text_id from sessions \
            union all select unnest(array[text_id, message_id]) from statements) ids where id between 1 and 5";
        assert_eq!(admin.value::<u32>(old_ids), 0);
        let all = list(&agent, HistoryFilter::default(), "");
        let failed = all.iter().find(|stat| stat.sqlstate == "22P02").unwrap();
        assert!(
            failed.text().starts_with("select crypt('****") && failed.message.starts_with("invalid input: "),
            "{failed:?}"
        );
        let plain = list(&agent, with_text("select pg_sleep(0.05), 'plain'"), "").remove(0);
        assert!(
            plain.executor().total >= 0.05 && plain.time_breakdown.is_none() == (version == 1),
            "{plain:?}"
        );
        assert_eq!(plain.lacks("times.locks"), version == 1);
        assert!(plain.lacks("minor_faults") && plain.lacks("wal_bytes"), "{plain:?}");
        let by_faults =
            GroupQueriesRequest { order_by: "minor_faults".into(), ..GroupQueriesRequest::default() };
        let groups = agent.call(agent.history().group_queries(by_faults)).unwrap().groups;
        let has_faults = |group: &Group| group.totals.as_ref().unwrap().figures.contains_key("minor_faults");
        assert!(!groups.is_empty() && !groups.iter().any(has_faults), "{groups:?}");

        client.run(&format!("select pg_sleep(0.05), 'new {version}'"));
        wait_for(&agent, &format!("'new {version}'"), 1);
        assert!(!list(&agent, with_text(&format!("'new {version}'")), "")[0].lacks("minor_faults"));
        launch = agent.stop(Signal::SIGTERM);
    }
}

#[test]
fn schemas_of_versions_1_and_2_are_upgraded_and_masked() {
    let _turn = together();
    check_warehouse_upgrades(&Postgres::start(12, &[]));
}

/// A line for each column, index and distribution key of the tables, apart from their partitions.
fn describe_schema(warehouse: &Postgres) -> BTreeSet<Vec<String>> {
    let tables = "(select pg_class.oid, relname from pg_class join pg_namespace on pg_namespace.oid = relnamespace \
        where nspname = 'yagpcc' and relkind in ('r', 'p') and relname !~ '_prt_') tables";
    let mut admin = warehouse.connect();
    let mut select =
        |what: &str, join: &str| admin.run(&format!("select relname, {what} from {tables} {join}")).rows;
    let mut lines = select(
        "attname, format_type(atttypid, null), attnotnull",
        "join pg_attribute on attrelid = tables.oid and attnum > 0 and not attisdropped",
    );
    lines.extend(select("pg_get_indexdef(indexrelid)", "join pg_index on indrelid = tables.oid"));
    if !warehouse.segments.is_empty() {
        lines.extend(select("pg_get_table_distributedby(oid)", ""));
    }
    lines.into_iter().collect()
}

/// Makes each released version's tables from the frozen SQL, less one metric, and has the agent open them.
pub fn check_frozen_schemas(warehouse: &Postgres) {
    let rig = start(Some(warehouse), "");
    let mut client = rig.server.connect();
    client.run("select pg_sleep(0.05), 'new'");
    wait_for(&rig.agent, "'new'", 1);
    let new_schema = describe_schema(warehouse);
    assert!(new_schema.len() > 3 * Metric::COUNT, "{new_schema:?}");
    let mut launch = rig.agent.stop(Signal::SIGTERM);

    let migrations =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../yagpcc-agent/crates/history/src/migrations");
    let backend = if warehouse.segments.is_empty() { "postgres" } else { "greenplum" };
    let anywhere = if warehouse.segments.is_empty() { "" } else { "distributed randomly" };
    let mut admin = warehouse.connect();
    for version in 1..=7 {
        admin.run("drop schema yagpcc cascade; create schema yagpcc; set search_path = yagpcc");
        admin.run(&format!(
            "create table yagpcc_schema (version bigint) {anywhere}; insert into yagpcc_schema values ({version})"
        ));
        for step in 1..=version {
            admin.run(&fs::read_to_string(migrations.join(format!("{backend}/{step}.sql"))).unwrap());
        }
        for table in ["statements", "slices", "sessions"] {
            admin.run(&format!("alter table {table} drop {}", Metric::Rss.column()));
        }

        let agent = launch.start();
        eventually("the tables to be opened", || (agent.history_status().bytes > 0).then_some(()));
        client.run("select pg_sleep(0.05), 'upgraded'");
        wait_for(&agent, "'upgraded'", 1);
        let schema = describe_schema(warehouse);
        let differences: Vec<_> = schema.symmetric_difference(&new_schema).collect();
        assert!(differences.is_empty(), "version {version}: {differences:?}");
        assert_eq!(admin.value::<u32>("select version from yagpcc_schema"), 7);
        launch = agent.stop(Signal::SIGTERM);
    }
}

#[test]
fn every_released_schema_gets_the_columns_and_indexes_of_a_new_one() {
    let _turn = together();
    check_frozen_schemas(&Postgres::start(12, &[]));
}
