//! Interconnect and motion figures, against what the server logs of its own counters.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{
    Postgres, eventually,
    greenplum_log::{LOG_FIGURES, Line, Logs, sums, tolerance},
    message::{extended, sync},
    network::{isolate, run},
};

use super::{ENDLESS, JOIN, cluster_tests, figure, start, watch, with_tables};
use crate::rig::{Described, Level, Rig, assert_near};

cluster_tests! {
    together [counters_are_the_servers_own, motion_works_over_tcp, bytes_go_on_past_four_gibibytes]
    detail: Detail,
}

cluster_tests! {
    together [packets_are_counted_from_system_calls, a_running_statement_has_traffic]
    at_detail: Detail, at_lean: Lean, portable: Portable,
}

cluster_tests! {
    alone [a_slow_statement_has_its_final_counters]
    slow_at_lean: Lean,
}

cluster_tests! {
    alone [lost_packets_show_in_their_query_alone, a_long_query_keeps_its_traffic_while_short_ones_hold_the_host_at_lean]
    auto: Auto,
}

/// Compares each process's figures with the logged ones that `wanted` accepts, and returns how many there were.
#[track_caller]
fn compare(rig: &Rig, stat: &QueryStat, lines: &[Line], wanted: impl Fn(&str) -> bool) -> usize {
    let (slices, mut logged) = (rig.slices(stat.key()).slices, sums(lines));
    logged.retain(|(_, name), _| !name.starts_with("spill.") && wanted(name));
    for (((segment, slice), name), &logged) in &logged {
        let cell =
            slices.iter().find(|it| (it.segment_key.unwrap().segindex, it.slice_id) == (*segment, *slice));
        let ours =
            figure(cell.unwrap_or_else(|| panic!("no slice {slice} on {segment}: {slices:?}")).metrics, name);
        assert!(
            ours.abs_diff(logged) <= tolerance(name, logged),
            "{name} of slice {slice} on segment {segment} in `{}`: we say {ours}, the log says {logged}",
            stat.text()
        );
    }
    logged.len()
}

fn counters_are_the_servers_own(level: Level) {
    let mut server = Postgres::create_greenplum(&[]);
    server.strip_executable();
    server.launch_cluster();
    let (rig, mut logs) = (watch(level, with_tables(server), ""), Logs::default());
    assert!(
        rig.agent
            .status()
            .servers
            .iter()
            .flat_map(|server| &server.gaps)
            .all(|gap| gap.why.contains("track_io_timing") || gap.what.starts_with("wal_bytes"))
    );
    let mut client = rig.server.connect();
    client.run(LOG_FIGURES);
    for (sql, status) in [
        (JOIN, QueryStatus::Done),
        ("select * from big where m < (select count(*) from small)", QueryStatus::Done),
        ("insert into small select m, n from big where n < 50000", QueryStatus::Done),
        ("select 1 / (a.n - 150001) from big a join big b on a.m = b.n order by 1", QueryStatus::Error),
        (JOIN, QueryStatus::Done),
    ] {
        logs.new_lines(&rig.server);
        let (stat, lines) = (rig.finished(&mut client, sql), logs.new_lines(&rig.server));
        assert!(stat.query_status() == status && !stat.lacks("sent.chunks"), "{stat:?}");
        assert!(!stat.quality().partial.iter().any(|name| name.contains('.')), "{stat:?}");
        assert!(
            compare(&rig, &stat, &lines, |_| true) >= 36
                && figure(stat.total_query_metrics, "sent.total_bytes") > 300_000
        );
    }

    // The log has only the ratios of the other six.
    let (stat, lines) =
        (rig.finished(&mut client, &format!("{JOIN} where true")), logs.new_lines(&rig.server));
    let mut compared = 0;
    for cell in rig.slices(stat.key()).slices {
        let place = (cell.segment_key.unwrap().segindex, cell.slice_id);
        let ours = |name: &str| figure(cell.metrics, &format!("interconnect.{name}")) as f64;
        assert!(ours("active_connections_num") > 0.0);
        for (word, sum, samples) in [
            ("recv_queue_size_avg", "total_recv_queue_size", "recv_queue_size_counting_time"),
            ("capacity_avg", "total_capacity", "capacity_counting_time"),
            ("freebuf_avg", "total_buffers", "buffer_counting_time"),
        ] {
            let logged = lines.iter().filter(|line| line.cell == place).find_map(|line| line.after(word));
            if let Some(logged) = logged.filter(|mean| mean.is_finite()) {
                assert_near(word, ours(sum) / ours(samples), logged, 0.0, 1e-5);
                compared += 1;
            }
        }
    }
    assert!(compared >= 12);

    // The portal, and its interconnect, stay open until the commit.
    client.run("begin");
    client.exchange(&[extended("select * from big"), sync()]);
    client.run("commit");
    let [.., select, commit] = &rig.since(&mut client)[..] else { panic!() };
    let received = |stat: &QueryStat| figure(stat.total_query_metrics, "received.chunks");
    assert_eq!(
        (received(select), received(commit)),
        (200_002, 0),
        "a chunk a row, and one to end each stream"
    );
}

fn motion_works_over_tcp(level: Level) {
    let (rig, mut logs) = (start(level, &["gp_interconnect_type = tcp"]), Logs::default());
    let mut client = rig.server.connect();
    client.run(LOG_FIGURES);
    let stat = rig.finished(&mut client, JOIN);
    assert!(compare(&rig, &stat, &logs.new_lines(&rig.server), |_| true) >= 27);
    assert!(stat.lacks("interconnect.snd_pkt_num") && !stat.lacks("sent.total_bytes"), "{stat:?}");
}

fn bytes_go_on_past_four_gibibytes(level: Level) {
    let (rig, mut logs) =
        (start(level, &["gp_max_packet_size = 65000", "gp_interconnect_queue_depth = 16"]), Logs::default());
    let mut client = rig.server.connect();
    client.run(LOG_FIGURES);
    let sql = "select sum(octet_length(x)) from (select repeat(repeat(s, 100), 100) x from big where gp_segment_id = 0 limit 14000) wide";
    let stat = rig.finished(&mut client, sql);
    assert!(figure(stat.total_query_metrics, "received.total_bytes") > 1 << 32, "{stat:?}");
    compare(&rig, &stat, &logs.new_lines(&rig.server), |name| !name.starts_with("interconnect."));
}

fn packets_are_counted_from_system_calls(level: Level) {
    let server = with_tables(Postgres::start_greenplum(&[]));
    let hooks = |rig: &Rig| {
        rig.agent.status().probes.iter().filter(|it| it.attached && it.name.starts_with("sys_")).count()
    };
    let plain = watch(level, server, "");
    let (without, server) = (hooks(&plain), plain.server);
    drop(plain.agent);
    let (mut rig, mut logs) = (watch(level, server, "--count-packets"), Logs::default());
    assert_eq!((without, hooks(&rig)), if level == Level::Portable { (2, 4) } else { (0, 2) });

    let mut client = rig.server.connect();
    client.run(LOG_FIGURES);
    for sql in [JOIN, "select count(*) from big a join big b on a.m = b.n"] {
        logs.new_lines(&rig.server);
        rig.finished(&mut client, sql);
        let stat = rig.last(&mut client);
        let counted = ["snd_pkt_num", "recv_pkt_num", "recv_ack_num", "retransmits", "status_query_msg_num"];
        assert!(
            compare(&rig, &stat, &logs.new_lines(&rig.server), |name| counted
                .iter()
                .any(|it| name.ends_with(it)))
                >= 25
        );
        assert!(
            stat.lacks("interconnect.crc_errors")
                && !stat.quality().partial.contains(&"interconnect.retransmits".into())
        );
        assert!(figure(stat.total_query_metrics, "interconnect.snd_pkt_num") > 200);
    }

    drop(client);
    rig.server.stop(nix::sys::signal::Signal::SIGINT);
    rig.server.segments.iter_mut().for_each(|segment| segment.stop(nix::sys::signal::Signal::SIGINT));
    eventually("the hooks to go with the servers", || (hooks(&rig) == 0).then_some(()));
}

/// Waits for its traffic to be seen growing.
fn see_it_grow(rig: &Rig, client: &mut yagpcc_tests::Client) -> QueryStat {
    client.start(ENDLESS);
    let key = rig.running(client).key();
    let sum = |stat: &QueryStat, name| figure(stat.total_query_metrics, name);
    let names =
        ["sent.total_bytes", "received.chunks", "interconnect.snd_pkt_num", "interconnect.recv_ack_num"];
    let first = rig.stat_when(key, "traffic", |stat| names.iter().all(|name| sum(stat, name) > 0));
    let later = rig
        .stat_when(key, "more traffic", |stat| names.iter().all(|name| sum(stat, name) > sum(&first, name)));
    assert!(!later.completed && later.slices >= 2, "{later:?}");
    rig.stat_when(key, "its optimizer", |stat| {
        stat.info().generator() == yagpcc_proto::PlanGenerator::Optimizer
    });

    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    client.receive();
    let ended = rig.stat_when(key, "its end", |stat| stat.completed);
    assert!(
        names.iter().all(|name| sum(&ended, name) >= sum(&later, name) && !ended.lacks(name)),
        "{ended:?}"
    );
    assert_eq!(ended.query_status(), QueryStatus::Canceled);
    ended
}

fn a_running_statement_has_traffic(level: Level) {
    let rig = start(level, &[]);
    let ended = see_it_grow(&rig, &mut rig.server.connect());
    assert!(level != Level::Detail || !ended.quality().partial.contains(&"sent.total_bytes".into()));
}

/// All of the traffic comes in the statement's last moments, after the last sample.
fn a_slow_statement_has_its_final_counters(level: Level) {
    let rig = start(level, &[]);
    let mut client = rig.server.connect();
    let sql = "select generate_series(1, 500) from (select pg_sleep(3) from gp_dist_random('gp_id') offset 0) slept";
    let rows = client.run(sql).rows.len() as u64;
    let stat = rig.ended(&client, sql);
    let [sent, received] =
        ["sent.chunks", "received.chunks"].map(|name| figure(stat.total_query_metrics, name));
    // Each segment ends its stream with one more chunk.
    assert_eq!((sent, received), (rows + 2, rows + 2), "{stat:?}");
    assert!(!stat.quality().partial.contains(&"sent.chunks".into()), "{stat:?}");
}

fn a_long_query_keeps_its_traffic_while_short_ones_hold_the_host_at_lean(level: Level) {
    let (rig, stop) = (start(level, &[]), AtomicBool::new(false));
    thread::scope(|scope| {
        let (mut brief, stop) = (rig.server.connect(), &stop);
        // How fast GPORCA plans depends on its build, and the rate must pass the budget.
        brief.run("set optimizer = off");
        scope.spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                brief.run("select * from small where n = 1");
            }
        });
        let watched = scope.spawn(|| {
            eventually("lean", || (rig.agent.status().collector_level == "lean").then_some(()));
            see_it_grow(&rig, &mut rig.server.connect())
        });
        let ended = watched.join();
        stop.store(true, Ordering::Relaxed);
        assert_eq!(ended.unwrap().quality().collector_level, "lean");
    });
    eventually("detail", || (rig.agent.status().collector_level == "detail").then_some(()));
}

fn lost_packets_show_in_their_query_alone(_: Level) {
    isolate();
    let server = with_tables(Postgres::start_greenplum(&[]));
    let mut clients = [server.connect(), server.connect()];
    run("nft add table inet loss");
    run("nft add chain inet loss input { type filter hook input priority 0 ; }");
    // A datagram's session id lies 20 bytes past the 8 of the UDP header, in the host's byte order.
    let session = u32::from_be_bytes(clients[0].session.to_ne_bytes());
    run(&format!(
        "nft add rule inet loss input meta l4proto udp @th,224,32 {session} numgen random mod 100 < 10 drop"
    ));

    let mut server = Some(server);
    for arguments in ["", "--count-packets"] {
        let (rig, mut logs) = (watch(Level::Detail, server.take().unwrap(), arguments), Logs::default());
        logs.new_lines(&rig.server);
        for client in &mut clients {
            client.run(LOG_FIGURES);
            client.start(JOIN);
        }
        assert!(clients.iter_mut().all(|client| client.receive().error.is_none()));
        let mut lines = logs.new_lines(&rig.server);
        lines.retain(|line| line.session == clients[0].session);
        let [lossy, clean] = clients.each_ref().map(|client| rig.ended(client, JOIN));
        compare(&rig, &lossy, &lines, |name| name.ends_with("retransmits") || name.ends_with("snd_pkt_num"));
        let [lossy, clean] =
            [lossy, clean].map(|stat| figure(stat.total_query_metrics, "interconnect.retransmits"));
        assert!(lossy > 100 && lossy >= 10 * clean, "{lossy} retransmits with loss, and {clean} without");
        server = Some(rig.server);
    }
}
