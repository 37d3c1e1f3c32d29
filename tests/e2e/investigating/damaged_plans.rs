//! The readers of plans on real executors' memory, in which words are changed at random.

use std::{
    cell::Cell,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use yagpcc_common::Memory;
use yagpcc_model::{
    HostCoverage, NodeReadings, Plan, QueryDetails, QueryRecord, SessionKey, Statement, StatementStatus,
    Timestamp, plan::PlanReading, sql::Encoding,
};
use yagpcc_target::{
    ProcessMemory,
    plan::{PlanReader, PlanWatch, Runner, UsedBefore},
};
use yagpcc_tests::{Client, Postgres, eventually};

use super::{
    plans::{self, NAP},
    progress,
};
use crate::{texts::prepared::inspect, turns::together};

const SLEEPERS: [&str; 5] = [
    "select k.name, sum(price), count(*) filter (where ok) from shop.kinds k left join a on a.s = k.code and a.n = any ('{1,2}') \
     where day between '2026-01-01' and '2026-02-28' and case when ok then 1.5 else big end > -2 and NAP \
     group by rollup (1) having max(at) + interval '1 day' > localtimestamp order by 2 desc limit 5",
    "select count(*) from long join short on short.n = long.m where long.n < 35000 or NAP",
    "select max(s) from (select * from long order by m offset 0) s where m < 500 or NAP",
    "select count(*) from a where (n < 30 or m = 5) and n > (select min(n) from b) and (select n from b where b.n = a.m limit 1) > 0 and NAP",
    "with c as (select m, count(*) from long group by m) select count(*) from (table c union all table c) u, b where u.m < b.n and NAP",
];

/// A process's memory, in which one word in `rarity` is something else. The same word always is.
struct DamagedMemory {
    real: ProcessMemory,
    seed: u64,
    /// 0 damages nothing.
    rarity: Cell<u64>,
}

impl Memory for DamagedMemory {
    fn value<T: bytemuck::Pod>(&self, _: u64) -> Option<T> {
        unreachable!("the readers copy whole pages")
    }

    fn text(&self, _: u64, _: &mut [u8]) {
        unreachable!("the readers copy whole pages")
    }

    fn fill(&self, address: u64, into: &mut [u8]) -> bool {
        let is_read = self.real.fill(address, into);
        let words = into.as_chunks_mut::<8>().0;
        for number in 0..(words.len() as u64).checked_div(self.rarity.get()).unwrap_or(0) {
            let mut hasher = DefaultHasher::new();
            (self.seed, address, number).hash(&mut hasher);
            let [place, other, kind] =
                [0, 16, 32].map(|shift| usize::try_from(hasher.finish() >> shift & 0xffff).unwrap());
            let place = place % words.len();
            // A neighbour's value makes cycles, and nodes of other kinds.
            words[place] = match kind % 6 {
                0 | 1 => words[(place + other % 32) % words.len()],
                2 => (other as u64 % 500).to_ne_bytes(),
                3 => (u64::MAX >> (other % 3)).to_ne_bytes(),
                4 => [0; 8],
                _ => hasher.finish().to_ne_bytes(),
            };
        }
        is_read
    }
}

/// Reads a plan as the agent does, with damage from the step `from` on, and serves it. Returns how many nodes it has.
fn read_and_serve(reader: &PlanReader<DamagedMemory>, rarity: u64, from: u64) -> Option<usize> {
    let step = |number| reader.memory.rarity.set(if number >= from { rarity } else { 0 });
    step(0);
    let plan = reader.executing().plans.pop()?;
    step(1);
    let mut statement =
        Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), "select", Timestamp(0), 1);
    let tree = reader.describe(&plan)?.concealed(&[&statement.sql]);
    step(2);
    let mut watch =
        PlanWatch::new(reader, plan, Runner::Session, |_| UsedBefore { blocks: Some(u64::MAX), cpu: 1 });
    for second in 0..2 {
        watch.refresh(reader, second * 1_000_000_000);
        step(3);
    }
    let text = tree.explain(|_| String::new());
    assert!(
        tree.is_well_formed()
            && text.len() < 1 << 20
            && !text.contains(|c: char| c.is_control() && c != '\n'),
        "{text}"
    );
    let reading = PlanReading {
        tree: Arc::new(tree),
        figures: NodeReadings::of(0, -1, watch.figures()),
        read_at: Timestamp(0),
    };
    statement.status = StatementStatus::Started;
    statement.plan = Some(Arc::new(Plan { text, reading: Some(reading), ..Plan::default() }));
    let details = QueryDetails::of(&QueryRecord::Precise(Arc::new(statement)), HostCoverage::default());
    let served = yagpcc_wire::query_plan(&details, None, true);
    let fractions = served.nodes.iter().map(|node| node.progress).chain([served.progress?.fraction]);
    assert!(fractions.flatten().all(|fraction| (0.0..=1.0).contains(&fraction)), "{:?}", served.nodes);
    Some(served.nodes.len())
}

/// Damages the memory of a process that sleeps in a plan. `YAGPCC_TEST_DAMAGE` sets in how many ways.
pub fn check_process(server: &Postgres, pid: i32) {
    let target = inspect(server, &[]);
    let read = |seed, rarity| {
        let memory = DamagedMemory { real: ProcessMemory(pid), seed, rarity: Cell::new(0) };
        let top_context = target.top_context.unwrap();
        let reader = PlanReader {
            memory: &memory,
            layout: &target.layout,
            encoding: Encoding::default(),
            top_context,
        };
        read_and_serve(&reader, rarity, seed % 4)
    };
    assert!(eventually("the undamaged plan", || read(0, 0)) > 1);
    let ways = std::env::var("YAGPCC_TEST_DAMAGE").map_or(24, |ways| ways.parse().unwrap());
    let served = (0..ways).filter_map(|seed| read(seed, 512 >> (3 * (seed / 4 % 3)))).count();
    assert!(served as u64 > ways / 3, "only {served} readings got as far as being served");
}

/// Makes the tables, and starts the statements.
pub fn start_sleepers(server: &Postgres) -> Vec<Client> {
    server.connect().run(&format!("{} {} analyze", plans::TABLES, progress::TABLES));
    let start = |sql: &str| {
        let mut client = server.connect();
        client.start(&sql.replace("NAP", NAP));
        client
    };
    SLEEPERS.map(start).into()
}

#[test]
fn damaged_executors_give_bounded_plans_or_none() {
    let _turn = together();
    for major in [12, 18] {
        let server = Postgres::start(
            yagpcc_tests::tools::in_place_of(major),
            &["max_parallel_workers_per_gather = 0"],
        );
        let sleepers = start_sleepers(&server);
        let asleep = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        eventually("all to sleep", || {
            (server.connect().value::<usize>(asleep) == sleepers.len()).then_some(())
        });
        for client in sleepers {
            check_process(&server, client.pid);
        }
    }
}
