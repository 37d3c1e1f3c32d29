//! The check of a layout's node tags against real servers' code.

use yagpcc_tests::tools::{arm64_postgres, postgres_prefix};

use super::open;
use crate::layout::Layouts;

#[test]
fn a_server_bears_out_its_own_versions_tags_and_not_anothers() {
    let layouts = Layouts::load(&[]).unwrap();
    let native = |major| postgres_prefix(major).join("bin/postgres");
    for (path, own, other) in
        [(native(12), "12", "14"), (native(18), "18", "16"), (arm64_postgres(), "13", "14")]
    {
        let binary = open(&path, &[]);
        let check = |major| binary.check_node_tags(layouts.find("postgresql", major).unwrap());
        check(own).unwrap();
        assert!(check(other).unwrap_err().0.contains("and the layout says"), "{own}");
    }
}
