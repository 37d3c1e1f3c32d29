//! What works a plan's progress and findings out, from the figures that other hosts send and from a stored tree.

use std::sync::Arc;

use yagpcc_model::{
    HostCoverage, NodeReadings, Plan, QueryDetails, QueryRecord, SessionKey, Statement, StatementStatus,
    Timestamp,
    plan::{Figure, NodeFigures, NodeMark, PlanReading, PlanTree},
};

const TREE: &str = r#"{"statement_memory":9,"nodes":[
{"id":0,"kind":"Sort","title":"Sort","total_cost":90.0,"rows":5.0},
{"id":1,"parent":0,"kind":"Motion","title":"Broadcast Motion 2:2","details":[{"label":"Hash Key","text":"n"}]},
{"id":2,"parent":1,"kind":"NestLoop","title":"Nested Loop","slice":1,"segments":2,"rows":1e7},
{"id":3,"parent":2,"kind":"Append","title":"Append","slice":1,"segments":2},
{"id":4,"parent":3,"role":"member","kind":"SeqScan","title":"Seq Scan on t","folded":4,"slice":1,"segments":2,
 "table":{"schema":"s","name":"t"},"wrapped_partition_key":"n","details":[{"label":"Filter","text":"n"}]},
{"id":5,"parent":2,"role":"inner","kind":"Hash","title":"Hash","repeats":true,"slice":1,"segments":2},
{"id":6,"parent":5,"kind":"CteScan","title":"CTE Scan on c","label":"CTE c","role":"init_plan"}]}"#;

/// A tree, a NUL, and the figures of two processes.
pub fn seeds() -> Vec<Vec<u8>> {
    let figures = |id: i32| {
        let mut figures = NodeFigures::default();
        figures.set_rows(1 << (4 * id));
        figures.set_position(3, 9);
        for figure in [
            Figure::Cpu,
            Figure::RowsRead,
            Figure::Size,
            Figure::MemoryWanted,
            Figure::Parts,
            Figure::Remaining,
        ] {
            figures.set(figure, 1 << 30);
        }
        figures.mark(if id > 4 { NodeMark::Finished } else { NodeMark::Current });
        (id, figures)
    };
    let [first, second] = [0, 1].map(|segment| NodeReadings::of(0, segment, (0..7).map(figures)).0);
    vec![[TREE.as_bytes(), &[0], &first, &second].concat()]
}

pub fn check(bytes: &[u8]) {
    let (tree, figures) = bytes.split_at(bytes.iter().position(|&byte| byte == 0).map_or(0, |end| end + 1));
    let stored =
        serde_json::from_slice(tree.strip_suffix(&[0]).unwrap_or(tree)).ok().filter(PlanTree::is_well_formed);
    let tree = stored.unwrap_or_else(|| serde_json::from_str(TREE).expect("it is a tree"));
    let reading =
        PlanReading { tree: Arc::new(tree), figures: NodeReadings(figures.into()), read_at: Timestamp(0) };
    let mut statement =
        Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), "select", Timestamp(0), 9);
    statement.status = StatementStatus::Started;
    statement.plan = Some(Arc::new(Plan { reading: Some(reading), ..Plan::default() }));
    let details = QueryDetails::of(&QueryRecord::Precise(Arc::new(statement)), HostCoverage::default());
    let plan = yagpcc_wire::query_plan(&details, None, true);
    let whole = plan.progress.and_then(|progress| progress.fraction);
    let mut fractions =
        plan.nodes.iter().flat_map(|node| [node.progress, Some(node.cpu_share)]).chain([whole]).flatten();
    assert!(fractions.all(|fraction| (0.0..=1.0).contains(&fraction)), "{:?}", plan.nodes);
    assert!(
        plan.findings
            .iter()
            .all(|finding| finding.node.is_none_or(|node| (node as usize) < plan.nodes.len()))
    );
}
