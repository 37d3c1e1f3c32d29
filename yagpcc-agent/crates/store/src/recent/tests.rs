//! Which statements share a bucket, while there is room and once there is none.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
    sync::Arc,
};

use yagpcc_model::{Bucket, Metric, OTHER_LABEL, OVERFLOW_TEXT, Owner, SessionKey, Statement, Timestamp};

use super::buckets::MinuteBuckets;

const QUICK: u64 = 50_000;

/// Buckets, and the last state in which each was published, as history would have it.
#[derive(Default)]
struct Minutes {
    buckets: MinuteBuckets,
    published: BTreeMap<i32, Bucket>,
    minute: i64,
    statements: i32,
    nanos: u64,
}

impl Minutes {
    fn run(&mut self, text: &str, nanos: u64, owner: Owner) {
        self.statements += 1;
        self.nanos += nanos;
        let key = SessionKey { id: 1, epoch: 1 }.query(self.statements);
        let statement = Statement::example(key, text, Timestamp::at_minute(self.minute), nanos);
        self.buckets.fold(&Statement { owner: Arc::new(owner), ..statement });
        if self.statements % 1000 == 0 {
            self.publish();
        }
    }

    fn publish(&mut self) {
        self.buckets.visit_changed(|bucket| _ = self.published.insert(bucket.first_key.ccnt, bucket.clone()));
    }

    /// The calls by some property of the buckets. It checks that every statement has been counted once.
    fn calls_by(&mut self, property: impl Fn(&Bucket) -> String) -> BTreeMap<String, u64> {
        self.publish();
        let mut calls = BTreeMap::new();
        for bucket in self.published.values() {
            *calls.entry(property(bucket)).or_default() += bucket.timing.calls;
        }
        let nanos: u64 = self.published.values().map(|bucket| bucket.metrics[Metric::Elapsed]).sum();
        assert_eq!((calls.values().sum::<u64>(), nanos), (self.statements.unsigned_abs().into(), self.nanos));
        calls
    }

    fn calls_by_text(&mut self) -> BTreeMap<String, u64> {
        self.calls_by(|bucket| bucket.sql.text.to_string())
    }

    fn calls_by_tag(&mut self, key: &str) -> BTreeMap<String, u64> {
        self.calls_by(|bucket| bucket.sql.tags.get(key).unwrap_or_default().into())
    }

    fn flood(&mut self, shapes: u32) {
        for number in 0..shapes {
            self.run(&format!("select a{}, b{}", number % 100, number / 100), QUICK, Owner::default());
        }
    }
}

fn application(name: impl Display) -> Owner {
    Owner { application: format!("{name}"), ..Owner::default() }
}

fn counts<const N: usize>(expected: [(&str, u64); N]) -> BTreeMap<String, u64> {
    expected.into_iter().map(|(name, calls)| (name.into(), calls)).collect()
}

#[test]
fn labels_and_tags_tell_buckets_apart_and_a_traces_id_does_not() {
    let mut minutes = Minutes::default();
    for (route, trace, owner) in [
        ("a", 1, application("web")),
        ("a", 2, application("web")),
        ("b", 3, application("web")),
        ("a", 4, application("job")),
        ("a", 5, Owner { role: "reports".into(), ..application("web") }),
        ("a", 6, Owner { client_address: "::1".into(), ..application("web") }),
        ("a", 7, Owner { resource_queue: "slow".into(), ..application("web") }),
    ] {
        minutes.run(&format!("select 1 /*route='{route}',traceparent='{trace}'*/"), QUICK, owner);
    }
    assert_eq!(minutes.calls_by_tag("route"), counts([("a", 6), ("b", 1)]));
    assert_eq!(minutes.calls_by_tag("traceparent"), counts([("", 7)]));
    assert_eq!(minutes.published.len(), 6);
}

#[test]
fn a_label_with_endless_values_is_given_up_and_no_other_is() {
    let mut minutes = Minutes::default();
    for number in 0..24_000 {
        let (shape, route) = (number % 25, ["a", "b", "c"][number % 3]);
        let text = format!("select c{shape} from t /*customer='x{}',route='{route}'*/", number / 10);
        let owner = Owner { role: ["", "reports"][number % 2].into(), ..application(number / 7) };
        minutes.run(&text, QUICK, owner);
    }
    assert_eq!(minutes.calls_by_tag("route"), counts([("a", 8000), ("b", 8000), ("c", 8000)]));
    assert_eq!(
        minutes.calls_by(|bucket| bucket.owner.role.clone()),
        counts([("", 12_000), ("reports", 12_000)])
    );
    assert_eq!(minutes.calls_by(|bucket| bucket.sql.shape.id.to_string()).len(), 25);
    assert!(minutes.calls_by_tag("customer")[OTHER_LABEL] > 20_000);
    assert!(minutes.calls_by(|bucket| bucket.owner.application.clone())[OTHER_LABEL] > 20_000);
    assert!(minutes.published.len() < 3500, "{}", minutes.published.len());
}

#[test]
fn sixty_clients_do_not_multiply_the_buckets() {
    let mut minutes = Minutes::default();
    for client in 0..60 {
        for shape in 0..300 {
            let owner = Owner { client_address: format!("10.0.0.{client}"), ..application(client % 2) };
            minutes.run(&format!("select c{shape} from t"), QUICK, owner);
        }
    }
    assert_eq!(
        minutes.calls_by(|bucket| bucket.owner.application.clone()),
        counts([("0", 9000), ("1", 9000)])
    );
    assert!(minutes.published.len() <= 3 * 300 + 500, "{}", minutes.published.len());
}

#[test]
fn endless_keys_and_combinations_of_tags_are_bounded_too() {
    let mut minutes = Minutes::default();
    for number in 0..12_000 {
        let mut text = format!("select 1 /*k{number}='v'");
        for bit in (0..14).filter(|bit| number >> bit & 1 == 1) {
            write!(text, ",bit{bit}='v'").unwrap();
        }
        minutes.run(&(text + "*/"), QUICK, Owner::default());
    }
    assert_eq!(minutes.calls_by(|bucket| bucket.sql.shape.template.to_string()).len(), 1);
    assert!(minutes.published.len() <= 6002, "{}", minutes.published.len());
}

#[test]
fn long_texts_take_no_short_ones_place() {
    let mut minutes = Minutes::default();
    let columns = "a, ".repeat(20_000);
    for number in 0..80 {
        minutes.run(&format!("insert into t{number}x ({columns}b) values (1)"), 40 * QUICK, Owner::default());
    }
    minutes.run("select cheap", QUICK, Owner::default());
    let calls = minutes.calls_by_text();
    assert!(calls["select cheap"] == 1 && calls[OVERFLOW_TEXT] > 30, "{}", calls.len());
}

#[test]
fn a_costly_shape_gets_a_place_however_many_have_come_before() {
    let mut minutes = Minutes::default();
    minutes.flood(15_000);
    minutes.run("select slow", 100 * QUICK, application("job"));
    for _ in 0..2000 {
        minutes.run("select frequent", QUICK, application("job"));
    }
    let calls = minutes.calls_by_text();
    assert!(calls["select slow"] == 1 && calls["select frequent"] > 1980, "{}", calls["select frequent"]);
    assert_eq!(minutes.calls_by(|bucket| bucket.owner.application.clone())["job"], 2001);

    // In the next minute it loses none of its calls.
    minutes.minute += 1;
    minutes.flood(6000);
    minutes.run("select frequent", QUICK, application("job"));
    assert_eq!(minutes.calls_by_text()["select frequent"], calls["select frequent"] + 1);
}

#[test]
fn the_remainder_has_its_name_though_it_begins_with_no_text_and_old_texts_are_shed() {
    let mut minutes = Minutes::default();
    minutes.run("", QUICK, Owner::default());
    minutes.flood(5010);
    for minute in 1..10 {
        minutes.minute = minute;
        minutes.run(&"x".repeat(1 << 20), QUICK, Owner::default());
    }
    let found = |ccnt| minutes.buckets.find(SessionKey { id: 1, epoch: 1 }.query(ccnt)).unwrap();
    assert!(found(2).sql.is_missing());
    assert_eq!((&*found(1).sql.text, found(1).timing.calls), (OVERFLOW_TEXT, 12));
}
