//! Walks the whole `SessionField` enum. What each value should mean is worked out here from the
//! .proto files alone, so a field that is wired to the wrong figure cannot agree with itself.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, MessageDescriptor, Value as Wire};
use yagpcc_model::{
    Activity, ActivitySnapshot, AgentIdentity, CommandRange, Distribution, Generator, LockSnapshot, LockWait,
    Login, Metric, Metrics, Owner, Plan, Quality, Report, SegmentKey, SessionKey, SessionUsage, SliceReport,
    Statement, StatementStatus, Timestamp,
};
use yagpcc_proto::{GetGpSessionsReq, SessionFieldWrapper, SessionState, SortOrder};
use yagpcc_store::SharedStore;

use super::{Listing, PageKey};

const SESSIONS: i32 = 24;

/// Sessions in which every field has an order of its own.
#[expect(clippy::too_many_lines, reason = "it sets every field there is")]
fn store() -> SharedStore {
    let store = SharedStore::new(Duration::ZERO);
    let now = Timestamp::now();
    let mut rows = Vec::new();
    let mut waits = Vec::new();
    for id in 1..=SESSIONS {
        let mut draws =
            (0..).map(|draw| foldhash::quality::FixedState::with_seed(1).hash_one((id, draw)) % 900_000 + 1);
        let mut draw = || draws.next().unwrap();
        macro_rules! any {
            (text) => {
                format!("t{}", draw())
            };
            (time) => {
                Some(Timestamp(now.0 - i64::from(any!(int)) * 1000))
            };
            (int) => {
                i32::try_from(draw()).unwrap()
            };
            (metrics) => {{
                let mut metrics = Metrics::default();
                for &metric in Metric::ALL {
                    metrics[metric] = draw();
                }
                metrics[Metric::Cpu] = metrics[Metric::UserCpu] + metrics[Metric::KernelCpu];
                metrics
            }};
        }
        let session = SessionKey { id, epoch: 1 };
        let owner = |[user, database, resource_group]: [String; 3]| {
            Arc::new(Owner { user, database, resource_group, ..Owner::default() })
        };
        let login = Login {
            pid: any!(int),
            postmaster: 1,
            owner: owner([any!(text), any!(text), any!(text)]),
            application: any!(text),
            client_address: any!(text),
            client_port: any!(int),
            started: Some(Timestamp(now.0 - 7_200_000_000_000).plus_nanos(draw())),
            backend_type: Login::CLIENT.into(),
            earlier_statement: None,
        };
        store.apply(Report::SessionOpened(session, Box::new(login.clone())));
        // The first is from before the last hour.
        let mut metrics = Metrics::default();
        for _ in 0..2 {
            let before = metrics;
            let added = any!(metrics);
            metrics = added.clone();
            for &metric in Metric::ALL.iter().filter(|metric| metric.merge() == yagpcc_model::Merge::Sum) {
                metrics[metric] += before[metric];
            }
            let usage = SessionUsage {
                session,
                observed: now,
                metrics: metrics.clone(),
                quality: Quality::default(),
                lost_records: 0,
                in_transaction: false,
            };
            store.apply(Report::Usage(Box::new(usage)));
        }

        let finished = 2 + draw() % 9;
        let depth = draw() % 4;
        for ccnt in 0..finished + depth {
            let text = format!("{}select {}", " ".repeat(usize::try_from(draw() % 9).unwrap()), any!(text));
            let mut statement = Statement::example(session.query(any!(int)), &text, any!(time).unwrap(), 0);
            statement.metrics = any!(metrics);
            let mut distribution = Distribution::new(SegmentKey::COORDINATOR, CommandRange::NONE);
            distribution.generator = [None, Some(Generator::Planner), Some(Generator::Optimizer)]
                [usize::try_from(draw() % 3).unwrap()];
            for slice in 0..draw() % 5 {
                let mut work =
                    SliceReport::example(0, slice.try_into().unwrap(), 1, StatementStatus::Done, 0);
                work.stats.metrics = any!(metrics);
                distribution.work.apply(1, &(&work).into());
            }
            statement.distribution = Some(distribution);
            let plan = Plan { id: draw(), template: any!(text), text: any!(text), ..Plan::default() };
            statement.plan = Some(Arc::new(plan));
            statement.owner = owner([any!(text), any!(text), any!(text)]);
            if let Some(level) = ccnt.checked_sub(finished) {
                statement.depth = level.try_into().unwrap();
                statement.status =
                    [StatementStatus::Started, StatementStatus::Submitted][usize::from(draw() % 2 == 0)];
            }
            if id > 1 {
                store.apply(Report::Statement(Arc::new(statement)));
            }
        }
        let waiting_reason = ["", "lock", "lock", "replication"][usize::try_from(draw() % 4).unwrap()];
        if waiting_reason == "lock" {
            waits.push((session, LockWait { blocker: any!(int), item: any!(text), ..LockWait::default() }));
        }
        rows.push(Arc::new(Activity {
            session: id,
            login,
            client_hostname: any!(text),
            transaction_start: any!(time),
            state_change: any!(time),
            state: any!(text),
            wait_event_type: any!(text),
            wait_event: any!(text),
            waiting_reason: waiting_reason.into(),
            xid: (draw() / 10_u64.pow(u32::from(id % 2 == 0))).to_string(),
            xmin: draw().to_string(),
            resource_group_id: any!(int).into(),
            resource_group_queued: any!(text),
            ..Activity::default()
        }));
    }
    store.apply(Report::Activity(Arc::new(ActivitySnapshot {
        roles: Arc::default(),
        postmaster: 1,
        epoch: 1,
        taken: now,
        text_limit: 0,
        rows,
    })));
    store.apply(Report::Locks(LockSnapshot { lacks_segments: false, postmaster: 1, taken: now, waits }));
    store
}

/// Every path from `message` to a field, with the name that a `SessionField` for it would have.
fn paths(message: &MessageDescriptor, prefix: &str) -> Vec<(String, Vec<FieldDescriptor>)> {
    let mut found = Vec::new();
    for field in message.fields().filter(|field| !field.is_list()) {
        let name = match (field.name(), prefix) {
            ("session_key", _) => "SESSION_FIELD_KEY".into(),
            ("hostname", _) => "SESSION_FIELD_HOST".into(),
            ("blocked_by_sess_id", _) => "SESSION_FIELD_BLOCKED_BY".into(),
            ("locked_item", _) => "SESSION_FIELD_BLOCKED_REASON".into(),
            (name @ ("running_query" | "running_query_status"), _) => format!("SESSION_FIELD_{name}"),
            (name, prefix) => format!("{prefix}{name}"),
        };
        found.push((name.to_uppercase(), vec![field.clone()]));
        let inner = match field.name() {
            "session_info" => "SESSION_FIELD_".into(),
            "aggregated_metrics" => "SESSION_FIELD_AGGREGATED_".into(),
            "running_query_info" | "query_metrics" => "QUERY_".into(),
            "total_metrics" => "TOTAL_".into(),
            "last_metrics" => "LAST_".into(),
            "systemStat" | "instrumentation" => prefix.to_owned(),
            "sent" => format!("{prefix}NET_SENT_"),
            "received" => format!("{prefix}NET_RECV_"),
            name @ ("spill" | "interconnect") => format!("{prefix}{name}_"),
            _ => continue,
        };
        let below = paths(field.kind().as_message().unwrap(), &inner);
        found.extend(below.into_iter().map(|(name, path)| (name, [vec![field.clone()], path].concat())));
    }
    found
}

/// Something that compares as the wire value should.
fn comparable(value: &Wire) -> Vec<(f64, String)> {
    let number = match value {
        Wire::Message(message) => {
            let fields: Vec<_> = prost_reflect::ReflectMessage::descriptor(message).fields().collect();
            return fields.iter().flat_map(|field| comparable(&message.get_field(field))).collect();
        }
        Wire::String(text) => return vec![(text.parse().unwrap_or(0.0), text.clone())],
        Wire::Bool(flag) => f64::from(*flag),
        Wire::I32(number) | Wire::EnumNumber(number) => f64::from(*number),
        Wire::I64(number) => *number as f64,
        Wire::U64(number) => *number as f64,
        Wire::F64(number) => *number,
        other => panic!("{other:?} is in no SessionField"),
    };
    vec![(number, String::new())]
}

fn value_at(row: &SessionState, path: &[FieldDescriptor]) -> Vec<(f64, String)> {
    let mut value = Wire::Message(
        DynamicMessage::decode(path[0].parent_message().clone(), &*row.encode_to_vec()).unwrap(),
    );
    for field in path {
        value = value.as_message().unwrap().get_field(field).into_owned();
    }
    comparable(&value)
}

#[test]
fn every_field_sorts_by_and_selects_its_own_value() {
    let store = store();
    let key = PageKey::generate().unwrap();
    let identity = AgentIdentity { hostname: "host".into(), ..AgentIdentity::default() };
    let list = |field: &[(i32, SortOrder)]| {
        let field = field
            .iter()
            .map(|&(field_name, order)| SessionFieldWrapper { field_name, order: order.into() })
            .collect();
        Listing::new(GetGpSessionsReq { field, ..GetGpSessionsReq::default() })
            .unwrap()
            .page(&store, &identity, &[], &key)
            .unwrap()
            .sessions_state
    };
    let pool = DescriptorPool::decode(yagpcc_proto::DESCRIPTORS).unwrap();
    let all_paths = paths(&pool.get_message_by_name("yagpcc.SessionState").unwrap(), "");
    let names = pool.get_enum_by_name("yagpcc.SessionField").unwrap();
    let fields: Vec<_> = names
        .values()
        .skip(1)
        .map(|value| {
            (value.number(), &all_paths.iter().find(|path| path.0 == value.name()).unwrap().1, value)
        })
        .collect();
    assert_eq!(fields.len(), 214 + 8);

    let by_key = list(&[]);
    let mut constant = Vec::new();
    assert!(by_key.iter().map(|row| row.session_key.unwrap().sess_id).eq(1..=SESSIONS.into()));
    for (number, path, name) in &fields {
        let mut valued: Vec<_> = by_key.iter().map(|row| (value_at(row, path), row.session_key)).collect();
        for (order, descending) in [(SortOrder::SortAsc, false), (SortOrder::SortDesc, true)] {
            // A stable sort leaves ties in the order of their keys.
            valued.sort_by(|a, b| {
                if descending { b.0.partial_cmp(&a.0) } else { a.0.partial_cmp(&b.0) }.unwrap()
            });
            let sorted = list(&[(*number, order)]);
            assert!(
                sorted.iter().map(|row| row.session_key).eq(valued.iter().map(|row| row.1)),
                "{}",
                name.name()
            );
        }
        if valued[0].0 == valued[valued.len() - 1].0 {
            constant.push(name.name());
        }

        let whole = &by_key[5];
        let part = list(&[(*number, SortOrder::Unspecified)]).swap_remove(5);
        assert_eq!(
            (value_at(&part, path), part.session_key, part.running_query),
            (value_at(whole, path), whole.session_key, whole.running_query)
        );
        let filled = fields.iter().filter(|other| other.0 != *number && !matches!(other.0, 1 | 24));
        let blank = SessionState::default();
        assert!(
            filled.step_by(7).all(|other| value_at(&part, other.1) == value_at(&blank, other.1)),
            "{}",
            name.name()
        );
    }
    assert_eq!(constant, ["SESSION_FIELD_HOST"]);

    let waiting_first = list(&[(15, SortOrder::SortDesc), (3, SortOrder::SortAsc)]);
    assert!(
        waiting_first
            .iter()
            .map(|row| row.session_info.as_ref().unwrap())
            .is_sorted_by_key(|info| (!info.waiting, info.pid))
    );
}
