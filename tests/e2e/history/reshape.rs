//! A warehouse whose rows have the shapes of an earlier version.

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::HistoryFilter;
use yagpcc_tests::{Postgres, eventually};

use super::{list, start, wait_for};
use crate::{rig::Described, turns::together};

/// Gives a warehouse's rows their old shapes, and has the agent rename them.
pub fn check_renaming(warehouse: &Postgres) {
    let rig = start(Some(warehouse), "");
    let mut client = rig.server.connect();
    client.run("select pg_sleep(0.05) from (values (1), (null)) old");
    client.run("do $$ begin perform pg_sleep(0.05); end $$ -- old");
    client.run("do $$ begin perform pg_sleep_for('50 ms'); end $$ -- old");
    wait_for(&rig.agent, "old", 3);
    let launch = rig.agent.stop(Signal::SIGTERM);

    let mut admin = warehouse.connect();
    admin.run(
        "set search_path = yagpcc; \
         insert into texts (id, needed_until, tier, text) values (-1, '2200-01-01', 2, 'do $1'), \
           (2, '2200-01-01', 2, 'select pg_sleep($1) from (values ($2), (null)) old'); \
         update statements set query_id = -1 where text_id in (select id from texts where text like 'do%old'); \
         update statements set query_id = 2 where text_id in (select id from texts where text like 'select%) old'); \
         delete from texts where text like 'do $$%end $$'; \
         update horizons set reshaped_through = -9223372036854775807 - 1",
    );
    let agent = launch.start();
    let unfinished = "select count(reshaped_through) from horizons";
    eventually("the renaming", || (admin.value::<u32>(unfinished) == 0).then_some(()));

    let templates = |old_id: i64| {
        let filter = HistoryFilter { query_ids: vec![old_id.cast_unsigned()], ..HistoryFilter::default() };
        list(&agent, filter, "")
            .iter()
            .map(|stat| stat.info().template_query_text.clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(templates(2), ["select pg_sleep($1) from (values ($2)) old"]);
    assert_eq!(
        templates(-1),
        ["do $$ begin perform pg_sleep_for($1); end $$", "do $$ begin perform pg_sleep($1); end $$"]
    );
    assert_eq!(agent.history_status().failed_writes, 0, "{}", agent.log());
}

#[test]
fn a_warehouses_old_ids_find_their_renamed_rows() {
    let _turn = together();
    check_renaming(&Postgres::start(12, &[]));
}
