//! Transactions, sessions, a function's steps and cursors.

use std::{thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use yagpcc_proto::{
    QueryKey, QueryStatus, SessionKey,
    ext::v1::{
        Cost, GetRelatedQueriesRequest, GetSessionLogRequest, ListTransactionsRequest, ListedQuery,
        RelatedQueries, SessionLog, Transaction, TransactionOutcome,
    },
};
use yagpcc_tests::{Agent, Postgres, cpu_seconds, eventually};

use crate::{
    blocking::{assert_prints, key_text},
    history::{calls, storing_in},
    rig::{Described, Level, Rig, Setup, assert_near, burn, seconds},
    turns::together,
};

const NIGHTLY: &str = "create table t (n int); \
    create function nightly() returns void language plpgsql as $$ begin \
        for i in 1..5 loop insert into t values (i); end loop; \
        perform pg_advisory_lock(1) from t limit 1; \
        update t set n = 1 / (n - 3); \
    end $$";

pub fn text(query: &ListedQuery) -> &str {
    &query.query.as_ref().unwrap().query_text
}

pub fn key(query: &ListedQuery) -> QueryKey {
    query.query.as_ref().unwrap().query_key.unwrap()
}

pub fn cpu(cost: Option<&Cost>) -> f64 {
    cost.unwrap().figures["runningTimeSeconds"]
}

#[track_caller]
pub fn related(agent: &Agent, key: QueryKey) -> RelatedQueries {
    agent
        .call(agent.history().get_related_queries(GetRelatedQueriesRequest { query_key: Some(key) }))
        .unwrap()
}

/// A session's whole log, which is read in small pages.
#[track_caller]
pub fn session_log(agent: &Agent, session: i32) -> SessionLog {
    let session = Some(SessionKey { sess_id: session.into(), tm_id: 0 });
    let mut request = GetSessionLogRequest { session, limit: 100, ..GetSessionLogRequest::default() };
    let mut whole = SessionLog::default();
    loop {
        let page = eventually("history to open", || {
            agent.call(agent.history().get_session_log(request.clone())).ok()
        });
        let queries = [whole.queries, page.queries].concat();
        whole =
            SessionLog { queries, transactions: [whole.transactions, page.transactions].concat(), ..page };
        if whole.next_page_token.is_empty() {
            return whole;
        }
        request.page_token.clone_from(&whole.next_page_token);
    }
}

#[track_caller]
fn transactions(agent: &Agent) -> Vec<Transaction> {
    agent.call(agent.history().list_transactions(ListTransactionsRequest::default())).unwrap().transactions
}

fn now() -> f64 {
    seconds(Some(std::time::SystemTime::now().into()))
}

#[track_caller]
fn find<'a>(queries: &'a [ListedQuery], start: &str) -> &'a ListedQuery {
    let found = queries.iter().find(|query| text(query).starts_with(start));
    found.unwrap_or_else(|| panic!("no `{start}` in {:?}", queries.iter().map(text).collect::<Vec<_>>()))
}

fn a_job_is_listed_in_order_after_a_restart(level: Level, warehouse: Option<&Postgres>) {
    let server = Postgres::start(15, &["fsync = off"]);
    server.connect().run(NIGHTLY);
    let agent = storing_in(Setup { major: 15, level }.launch(&server, ""), warehouse).start();
    agent.wait_for_first_poll();
    let mut job = server.connect_with("-c application_name=nightly").unwrap();
    let (slow, fetch) = ("select pg_sleep(0.2)", "fetch 2 from c");
    let declare = "declare c cursor for select pg_sleep(0.1) from generate_series(1, 9)";

    let work = burn(1_000_000);
    let block = ["begin", &work, declare, fetch, "close c", "commit"];
    let (block_began, cpu_before) = (now(), cpu_seconds(job.pid));
    job.run(block[0]);
    sleep(Duration::from_millis(700));
    block[1..].iter().for_each(|sql| _ = job.run(sql));
    let (block_length, block_cpu) = (now() - block_began, cpu_seconds(job.pid) - cpu_before);
    let vacuum_began = now();
    job.run("vacuum t");
    job.run(slow);
    (0..1000).for_each(|_| _ = job.run("select 'flood'"));
    job.run(slow);
    (0..50).for_each(|_| _ = job.run("select 'flood'"));
    let (session, job_cpu) = (job.session, cpu_seconds(job.pid));
    drop(job);
    eventually("the session's end", || session_log(&agent, session).totals.filter(|totals| totals.is_over));
    let agent = agent.stop(Signal::SIGTERM).start();

    let log = session_log(&agent, session);
    let texts: Vec<_> = log.queries.iter().map(text).collect();
    assert_eq!(texts[..8], [&block[..], &["vacuum t", slow]].concat());
    assert_near("the vacuum's start", seconds(log.queries[6].start_time) - vacuum_began, 0.0, 0.0, 0.1);
    let gaps = log.queries.iter().filter_map(|query| query.left_out_before).chain(log.left_out_after);
    let left_out: Vec<_> = gaps.map(|gap| (gap.count, gap.may_be_more)).collect();
    assert!(matches!(left_out[..], [(500.., false), (30.., false)]), "{left_out:?}");
    assert_eq!(texts.len() as u64 + left_out[0].0 + left_out[1].0, 1059);
    assert_eq!(texts.iter().filter(|text| **text == slow).count(), 2);
    let totals = log.totals.as_ref().unwrap();
    assert_eq!((totals.statement_count, &*totals.application_name), (Some(1059), "nightly"));
    assert_near("the job's CPU", cpu(totals.cost.as_ref()), job_cpu, 0.05, 0.03);
    assert_eq!(calls(&agent, "vacuum"), 1, "a logged statement is counted once");

    let [transaction] = &transactions(&agent)[..] else { panic!("{:?}", transactions(&agent)) };
    assert_eq!((transaction.outcome(), transaction.statement_count), (TransactionOutcome::Committed, 6));
    assert!(
        transaction.is_complete
            && transaction.idle_seconds >= 0.69
            && log.transactions == [transaction.clone()]
    );
    assert_near("its length", transaction.seconds, block_length, 0.0, 0.1);
    let busy = transaction.cost.as_ref().unwrap().figures["total"];
    assert_near("its idle and busy time", transaction.idle_seconds + busy, transaction.seconds, 0.0, 0.001);
    assert_near("its CPU", cpu(transaction.cost.as_ref()), block_cpu, 0.05, 0.03);

    let [declared, fetched] = [declare, fetch].map(|sql| key(find(&log.queries, sql)));
    let of_fetch = related(&agent, fetched);
    assert_eq!(of_fetch.cursor.as_ref().map(text), Some(declare));
    assert_eq!(of_fetch.transaction_queries.iter().map(text).collect::<Vec<_>>(), block);
    assert_eq!(related(&agent, declared).fetches.iter().map(text).collect::<Vec<_>>(), [fetch, "close c"]);
    let flood = log.queries.iter().rfind(|query| text(query).contains("flood")).unwrap();
    assert_eq!(agent.query(key(flood)).unwrap().query_stat.unwrap().start_time, flood.start_time);

    let session = session.to_string();
    assert_prints(
        &agent,
        &["history", "--session", &session],
        &["vacuum t", "statements left out)", "statements 1059"],
    );
    assert_prints(
        &agent,
        &["history", "--session", &session, "--limit", "2", "--format", "csv"],
        &["left_out_before", "goes on"],
    );
    assert_prints(
        &agent,
        &["history", "transactions", "--sort", "idle", "--session", &session],
        &["committed"],
    );
    assert_prints(
        &agent,
        &["query", &key_text(fetched)],
        &["Its cursor:", "declare c cursor", "Its transaction: committed"],
    );
    assert!(!agent.cli(&["history", "top", "--session", &session]).status.success());
}

#[test]
fn a_job_is_listed_at_detail_from_a_warehouse() {
    let _turn = together();
    a_job_is_listed_in_order_after_a_restart(Level::Detail, Some(&Postgres::start(12, &[])));
}

#[test]
fn a_job_is_listed_at_lean_from_a_file() {
    let _turn = together();
    a_job_is_listed_in_order_after_a_restart(Level::Lean, None);
}

#[test]
fn a_function_lists_its_steps_while_it_runs_and_the_one_that_failed_after_a_restart() {
    let _turn = together();
    let rig = Setup { major: 15, level: Level::Detail }.start_with(&[], "");
    let [mut holder, mut client] = [(); 2].map(|()| rig.server.connect());
    holder.run(&format!("{NIGHTLY}; select pg_advisory_lock(1)"));
    client.start("select nightly()");
    let function = rig.running(&client).key();
    let outline = |related: &RelatedQueries| -> Vec<_> {
        related
            .steps
            .iter()
            .map(|step| (text(step)[..6].to_lowercase(), step.calls, step.query_status()))
            .collect()
    };
    let running =
        eventually("its steps", || Some(related(&rig.agent, function)).filter(|it| it.steps.len() == 2));
    assert_eq!(
        outline(&running),
        [("insert".into(), 5, QueryStatus::Done), ("select".into(), 1, QueryStatus::Start)]
    );
    holder.run("select pg_advisory_unlock(1)");
    assert_eq!(client.receive().error.unwrap().0, "22012");
    rig.stat_when(function, "its end", |stat| stat.completed);

    let Rig { agent, server: _server } = rig;
    let agent = agent.stop(Signal::SIGTERM).start();
    eventually("history to open", || agent.query(function).ok());
    let finished = related(&agent, function);
    let done = QueryStatus::Done;
    assert_eq!(
        outline(&finished),
        [("insert".into(), 5, done), ("select".into(), 1, done), ("update".into(), 1, QueryStatus::Error)]
    );
    assert_eq!(finished.steps_left_out, None);
    assert_prints(&agent, &["query", &key_text(function)], &["Its steps:", "update t set n = 1 / (n - 3)"]);
}

#[test]
fn a_polled_transaction_is_marked_and_has_no_statement_from_after_it() {
    let _turn = together();
    let rig = Setup { major: 15, level: Level::Procfs }.start_with(&[], "");
    let mut client = rig.server.connect();
    client.run("begin");
    client.run("select 'inside', pg_sleep(0.7)");
    let open =
        eventually("it to be stored", || transactions(&rig.agent).pop().filter(|it| it.idle_seconds > 0.0));
    assert_eq!(open.outcome(), TransactionOutcome::Open);
    client.run("commit");
    client.run("select 'after', pg_sleep(0.7)");

    let ended =
        eventually("its end", || transactions(&rig.agent).pop().filter(|it| it.outcome() != open.outcome()));
    assert!(!ended.is_complete && ended.cost.as_ref().unwrap().data_quality.as_ref().unwrap().is_partial);
    let listed = related(&rig.agent, ended.first_query.unwrap().query_key.unwrap()).transaction_queries;
    find(&listed, "select 'inside'");
    assert!(listed.iter().all(|query| !text(query).contains("after")), "{listed:?}");
    assert_eq!(session_log(&rig.agent, client.session).totals.unwrap().statement_count, None);
}
