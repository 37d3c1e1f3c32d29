//! Parsers of text that users write.

use std::sync::LazyLock;

use yagpcc_api::{PageKey, Walk};
use yagpcc_history::Position;
use yagpcc_model::{
    QueryKey, SessionKey, Timestamp,
    sql::{
        Analyzer, Encoding, TextEnding, mask_label, mask_stored_message, mask_stored_plan,
        mask_stored_template, mask_stored_text, reshape_template, statement_ranges,
    },
};
use yagpcc_pgconn::Dsn;
use yagpcc_target::Title;

fn bytes_of(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().into()).collect()
}

pub fn statements() -> Vec<Vec<u8>> {
    bytes_of(&[
        "select a, -1.5e3, x'ff' from t where b in (1, 2, 3) and c = $1 /* a /* nested */ note */; commit -- end",
        "alter role \"é\"\"\" password E'it\\'s'\n'more'; select U&'\\0061' uescape '!'",
        "do $f$ begin perform dblink('host=a password=b', $$postgres://u:p@h/d$$); end $f$",
        "insert into t values (1, 'a'), (2, 'b'); declare c cursor for select array[1, 2]::int[]",
        "/*job:a,line:b, c*/ prepare p as values (null::int[], f(date '1')), (1, 2) /*route='%2F',id='it\\'s'*/",
        "savepoint \"s1_x2\"; drop table tmp_8f31c207aa90, e_2026_01; select (a, b) in ((1, 2), (cast(3 as t), 4))",
        "copy t to program 'API_KEY=a curl -H \"X-Id: b\" h?%73ig=c'; set app.token to d; select 'it\\'s' || e",
        "insert into u (a, pwd) values (1, crypt('a', s)); select case when token::text = '{\"key\": 1}' then 2 end",
        "Result\n  Output: hmac(a, 'b'::text)\n  Foreign Program: sshpass -p c\nNested: select f(pass => 'd",
    ])
}

pub fn check_sql(bytes: &[u8]) {
    let is_cut = bytes.len() % 2 == 1;
    let ending = TextEnding::from_cut(is_cut);
    let sql = Encoding::named(["UTF8", "EUC_JP", "WIN1251"][bytes.len() % 3]).decode(bytes, ending);
    let mut analyzer = Analyzer::default();
    let text = analyzer.analyze(&sql, ending);
    assert!(text.masked || *text.text == *sql);
    text.censor(&sql, is_cut);
    analyzer.conceal(&sql);

    mask_label(sql.to_string());
    check_stored(&sql);
    check_secret(&sql);

    let redacted = Analyzer::redacting().analyze(&sql, ending);
    assert_eq!(redacted.shape, text.shape);
    assert!(*redacted.text == *text.shape.template || text.shape.template.contains("$n"));
    reshape_template(&sql);
    let execute = analyzer.analyze("execute p(1)", TextEnding::Whole);
    assert!(analyzer.executing(&execute, &text).matches(&execute));
    text.executed_name();

    // Shapes are cached by the text without its digits.
    let other = sql.replace('1', "27");
    let warm = analyzer.analyze(&other, ending);
    let cold = Analyzer::default().analyze(&other, ending);
    assert_eq!(
        (warm.shape, warm.text, warm.several, warm.tags),
        (cold.shape, cold.text, cold.several, cold.tags)
    );

    let ranges = statement_ranges(&sql);
    assert!(ranges.iter().all(|range| sql.get(range.clone()).is_some_and(|piece| !piece.is_empty())));
    assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
}

/// Masking what is stored a second time changes nothing.
fn check_stored(stored: &str) {
    let text = mask_stored_text(stored);
    assert_eq!(mask_stored_text(&text), text);
    let template = mask_stored_template(stored);
    assert_eq!(mask_stored_template(&template), template);
    let message = mask_stored_message(stored, stored);
    assert_eq!(mask_stored_message(stored, &message), message);
    let plan = mask_stored_plan("", stored);
    assert_eq!(mask_stored_plan("", &plan), plan);
}

/// Whatever a credential holds, none of it shows.
fn check_secret(filling: &str) {
    const CANARY: &str = "canary";
    let secret = format!("{CANARY} {} {CANARY}", filling.replace('\'', "''"));
    let sql = match filling.len() % 4 {
        0 => format!("select pgp_sym_encrypt(a, '{secret}') from t"),
        1 => format!("copy t to program 'TOKEN={secret} cat'"),
        2 => format!("alter server s options (add pass '{secret}')"),
        _ => format!("insert into u (a, pwd) values (1, '{secret}')"),
    };
    let masked = Analyzer::default().analyze(&sql, TextEnding::Whole);
    assert!(!masked.text.contains(CANARY) && !masked.shape.template.contains(CANARY), "{sql}");
    assert!(!masked.censor(&format!("{CANARY}: not found"), false).contains(CANARY), "{sql}");
}

pub fn titles() -> Vec<Vec<u8>> {
    bytes_of(&[
        "alice sales 10.0.0.1(42) con7 seg3 cmd12 slice2 MPPEXEC UPDATE waiting",
        "a b [local] con1 idle",
    ])
}

pub fn check_title(bytes: &[u8]) {
    assert!(Title::parse(bytes).is_none_or(|title| title.session >= 0 && title.slice >= 0));
    let named_so =
        [b"postgres:  6000, ", bytes, b" 10.0.0.1(42) con7 seg3 cmd12 slice2 MPPEXEC SELECT"].concat();
    let expected = Title { session: 7, is_executor: true, ccnt: Some(12), slice: 2, waits_for_lock: false };
    assert_eq!(Title::parse(&named_so), Some(expected));
}

static PAGE_KEY: LazyLock<PageKey> = LazyLock::new(|| PageKey::generate().expect("there are random numbers"));

fn walk() -> Walk {
    Walk { began: Timestamp(1), returned: vec![SessionKey { id: 7, epoch: 5 }] }
}

pub fn tokens() -> Vec<Vec<u8>> {
    bytes_of(&[
        &PAGE_KEY.issue(&walk(), b"", Timestamp(0)),
        "1798268992-4242-17",
        "ff.65a1b2c3d4e5f.6b2f.1092.11",
        "postgres://u:p%40@[::1]:5432,b:1/db?sslmode=require&connect_timeout=3",
        "host=/tmp,a port=1,2 password='it\\'s' hostaddr=,127.0.0.1",
    ])
}

/// Page tokens, query keys, places in history, and DSNs.
pub fn check_token(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    assert!(PAGE_KEY.redeem(&text, b"", Timestamp(0)).ok().is_none_or(|redeemed| redeemed == walk()));
    if let Ok(key) = text.parse::<QueryKey>() {
        assert_eq!(key.to_string().parse().ok(), Some(key));
    }
    if let Ok(position) = text.parse::<Position>() {
        assert_eq!(position.to_string().parse(), Ok(position));
    }
    if let Ok(Some(dsn)) = Dsn::new(Some(&text), |_| None) {
        assert!(!dsn.hosts.is_empty(), "{dsn}");
    }
}
