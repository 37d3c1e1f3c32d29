//! Works out how far each node and the whole statement have got, from the few nodes that know their position.
//!
//! A *stage* is a source of rows, such as a scan, with the nodes that its rows stream through. It ends at a node that
//! needs all its input before it returns anything, such as a sort, whose output is the source of another stage.
//! A stage has got as far as its source has. The planner's costs say how the stages compare.

use std::time::Duration;

use foldhash::HashMap;

use super::{
    figures::Figure,
    sums::PlanSums,
    tree::{NodeRole, PlanNode},
};
use crate::{Generator, Metric, Metrics};

/// What GPORCA adds to the cost of every scan.
const GPORCA_SCAN_COST: f64 = 431.0;
const MIN_WEIGHT: f64 = 0.01;
/// About how many seconds a unit of cost takes, which prices the stages that have not begun.
const PLANNER_SECONDS_PER_COST: f64 = 1e-5;
const GPORCA_SECONDS_PER_COST: f64 = 1e-2;
/// A source that has got less far may only have filled a motion's buffers, and tells nothing of its pace.
const MIN_TELLING_POSITION: f64 = 0.002;
/// Work whose position is unknown is overlooked if it is less than this share of the rest.
const NEGLIGIBLE_SHARE: f64 = 0.1;
/// A statement that is still running is never shown as complete.
const MAX_RUNNING_FRACTION: f64 = 0.99;

/// How far a running statement has got.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// The share of its time that is behind it.
    pub fraction: Option<f64>,
    pub remaining_seconds: Option<f64>,
    /// What it is doing, in words.
    pub stage: String,
}

#[derive(Clone, Copy, Debug)]
struct Stage {
    source: usize,
    /// The node that takes in all its rows, if any does.
    sink: Option<usize>,
    /// Its nodes' own costs.
    weight: f64,
    /// `None` while it is at work and its source has no position.
    done: Option<f64>,
    /// The seconds that it has left at the pace that its source has had.
    remaining: Option<f64>,
    /// Its source is its only one, and not the one that is at work of several.
    is_single: bool,
}

impl Stage {
    fn weight_left(&self) -> f64 {
        self.weight * (1.0 - self.done.unwrap_or(0.0))
    }

    fn is_measured(&self) -> bool {
        self.done.is_some_and(|done| done < 1.0 && (done >= MIN_TELLING_POSITION || self.remaining.is_some()))
    }
}

/// A plan divided into stages.
pub struct Stages<'a> {
    sums: &'a PlanSums<'a>,
    is_gporca: bool,
    all: Vec<Stage>,
    /// The last stage of each common table expression, by its name.
    ctes: HashMap<&'a str, Stage>,
    /// The source of the stage that each node's rows stream in.
    sources: Vec<Option<usize>>,
    /// How far each node has got.
    pub nodes: Vec<Option<f64>>,
}

impl<'a> Stages<'a> {
    pub fn new(sums: &'a PlanSums<'a>, generator: Option<Generator>) -> Self {
        let is_gporca = generator == Some(Generator::Optimizer);
        let tree = sums.tree;
        let nodes = vec![None; tree.nodes.len()];
        let mut stages = Self {
            sums,
            is_gporca,
            all: Vec::new(),
            ctes: HashMap::default(),
            sources: vec![None; nodes.len()],
            nodes,
        };
        if !tree.nodes.is_empty() {
            stages.finish(0, None);
        }
        // A node that is run again and again has got as far as the one that runs it.
        for (index, node) in tree.nodes.iter().enumerate().filter(|(_, node)| node.repeats) {
            stages.nodes[index] = node.parent.and_then(|parent| stages.nodes[parent]);
        }
        stages
    }

    fn node(&self, index: usize) -> &'a PlanNode {
        &self.sums.tree.nodes[index]
    }

    /// A node's cost without its children's.
    fn own_cost(&self, index: usize) -> f64 {
        let children = &self.sums.children[index];
        let mut own = self.sums.tree.own_cost(index, children);
        if self.is_gporca && children.is_empty() && own >= GPORCA_SCAN_COST {
            own -= GPORCA_SCAN_COST * self.node(index).folded.max(1) as f64;
        }
        own.max(MIN_WEIGHT)
    }

    /// The share of a node's work that is done as its input comes, if it returns nothing until all has.
    fn input_share(&self, index: usize) -> Option<f64> {
        let node = self.node(index);
        match &*node.kind {
            "Sort" => Some(0.5),
            "Agg" | "SetOp" if node.title.contains("Hash") && !node.title.starts_with("Streaming") => {
                Some(0.8)
            }
            // Its later batches are joined only once it has seen all its outer rows.
            "HashJoin" if self.sums.inputs(index).any(|hash| self.has_batches(hash)) => Some(0.5),
            _ => None,
        }
    }

    fn has_batches(&self, index: usize) -> bool {
        self.node(index).kind == "Hash" && self.sums.nodes[index].max[Figure::Parts] > 1
    }

    /// A stage that has only its source so far.
    fn source(&self, index: usize, weight: f64) -> Stage {
        let remaining = self.sums.nodes[index].max.get(Figure::Remaining).map(|nanos| nanos as f64 / 1e9);
        Stage {
            source: index,
            sink: None,
            weight,
            done: self.sums.position(index),
            remaining,
            is_single: true,
        }
    }

    /// Follows a subtree whose rows go no further than `sink`.
    fn finish(&mut self, index: usize, sink: Option<usize>) -> Option<Stage> {
        let stage = Stage { sink, ..self.follow(index)? };
        self.all.push(stage);
        Some(stage)
    }

    /// Follows a subtree, and returns the stage that its top node's rows belong to. A node that repeats has none.
    fn follow(&mut self, index: usize) -> Option<Stage> {
        let node = self.node(index);
        let mut inputs = Vec::new();
        let last_input = self.sums.inputs(index).last();
        for &child in &self.sums.children[index] {
            let streams = match self.node(child).role {
                _ if node.repeats || node.kind.ends_with("BitmapHeapScan") => false,
                NodeRole::Member if node.kind == "Sequence" => Some(child) == last_input,
                role => matches!(role, NodeRole::Outer | NodeRole::Member),
            };
            if streams {
                inputs.extend(self.follow(child));
            } else if let Some(stage) = self.finish(child, Some(index).filter(|_| !node.repeats))
                && let Some(name) = self.node(child).label.strip_prefix("CTE ")
            {
                self.ctes.insert(name, stage);
            }
        }
        if node.repeats {
            return None;
        }
        let cost = self.own_cost(index);
        let stage = match (merge(&inputs), self.input_share(index)) {
            (None, _) => self.leaf(index, cost),
            (Some(input), Some(share)) => return Some(self.block(index, input, share, cost)),
            (Some(input), None) => self.stream(index, input, cost),
        };
        self.nodes[index] = stage.done;
        self.sources[index] = stage.is_single.then_some(stage.source);
        Some(stage)
    }

    fn leaf(&self, index: usize, cost: f64) -> Stage {
        let own = self.source(index, cost);
        // A scan of a common table expression makes that produce its rows.
        let name =
            self.node(index).title.strip_prefix("CTE Scan on ").and_then(|rest| rest.split(' ').next());
        match name.and_then(|name| self.ctes.get(name)) {
            Some(cte) if own.done != Some(1.0) && cte.is_measured() => {
                Stage { weight: cost, sink: None, ..*cte }
            }
            _ => own,
        }
    }

    /// Adds a node to its input's stage. It may be further on than that, as a limit is, or done with it.
    fn stream(&self, index: usize, input: Stage, cost: f64) -> Stage {
        let own = self.source(index, input.weight + cost);
        match (own.done, input.done) {
            (Some(ahead), Some(behind)) if ahead > behind => own,
            (Some(ahead), None) if ahead > 0.0 => own,
            _ => Stage { weight: own.weight, ..input },
        }
    }

    /// Ends a stage at a node that needs all its input, and begins the stage of its output.
    fn block(&mut self, index: usize, mut input: Stage, share: f64, cost: f64) -> Stage {
        let mut output = self.source(index, cost * (1.0 - share));
        if output.done == Some(1.0) {
            input.done = output.done;
        } else if input.done != Some(1.0) {
            output.done = output.done.or(Some(0.0));
        }
        self.all.push(Stage { sink: Some(index), weight: input.weight + cost * share, ..input });
        self.nodes[index] = input.done.map(|done| share * done + (1.0 - share) * output.done.unwrap_or(0.0));
        output
    }

    /// The node whose position on each segment is this one's too.
    pub fn source_in_slice(&self, index: usize) -> Option<usize> {
        self.sources[index].filter(|&source| self.node(source).slice == self.node(index).slice)
    }

    /// Whether a node that needs all its input has had it, and has yet to return a row.
    pub fn is_between_stages(&self, index: usize) -> bool {
        let has_all = self.sums.input(index).is_some_and(|input| self.nodes[input] == Some(1.0));
        has_all && self.sums.position(index).is_none()
    }

    fn describe(&self, stage: &Stage) -> String {
        let source = self.node(stage.source);
        let name = match &source.table {
            Some(table) if source.folded != 0 => format!("Scans of {table}"),
            _ => source.name().to_owned(),
        };
        match stage.sink {
            Some(sink) => format!("{name}, for {}", self.node(sink).name()),
            None => name,
        }
    }

    /// How far the statement with these metrics has got. They are later than its nodes' figures by `reading_age`.
    pub fn of_statement(&self, metrics: &Metrics, reading_age: Duration) -> Progress {
        let executing =
            Duration::from_nanos(metrics[Metric::Elapsed].saturating_sub(metrics[Metric::StartupTime]));
        let elapsed = executing.saturating_sub(reading_age).as_secs_f64();
        let left: f64 = self.all.iter().map(Stage::weight_left).sum();
        let unknown = self.all.iter().filter(|stage| stage.done.is_none());
        let unknown = unknown.max_by(|a, b| a.weight.total_cmp(&b.weight));
        let measured = self.all.iter().filter(|stage| stage.is_measured());

        // Where no source has had its pace measured, the time so far prices the work that is left.
        let done: f64 = self.all.iter().map(|stage| stage.weight - stage.weight_left()).sum();
        let seconds_left = |stage: &Stage| stage.remaining.unwrap_or(stage.weight_left() * elapsed / done);
        let slowest = measured.max_by(|a, b| seconds_left(a).total_cmp(&seconds_left(b)));
        let is_in_doubt = unknown.is_some_and(|stage| stage.weight > NEGLIGIBLE_SHARE * left);
        let Some(slowest) = slowest.filter(|_| !is_in_doubt) else {
            let stage = slowest.or(unknown).map(|stage| self.describe(stage));
            let current = || self.sums.nodes.iter().rposition(|node| node.is_current);
            let stage = stage.or_else(|| Some(self.node(current()?).name().into()));
            return Progress { stage: stage.unwrap_or_default(), ..Progress::default() };
        };

        let seconds_per_cost = seconds_left(slowest) / slowest.weight_left();
        let typical = if self.is_gporca { GPORCA_SECONDS_PER_COST } else { PLANNER_SECONDS_PER_COST };
        let later: f64 = self.all.iter().filter(|stage| !stage.is_measured()).map(Stage::weight_left).sum();
        let remaining = seconds_left(slowest) + later * seconds_per_cost.min(typical);
        // A stage that has slowed down has not thereby undone any work.
        let behind = elapsed.max(seconds_per_cost * (slowest.weight - slowest.weight_left()));
        let fraction = behind / (behind + remaining);
        // A statement that is overdue has slowed down, and is not about to end.
        let remaining = (remaining - reading_age.as_secs_f64()).max(remaining / 2.0);
        Progress {
            fraction: fraction.is_finite().then_some(fraction.min(MAX_RUNNING_FRACTION)),
            remaining_seconds: Some(remaining).filter(|seconds| seconds.is_finite()),
            stage: self.describe(slowest),
        }
    }
}

/// Makes one stage of a node's inputs, which run one after another or side by side.
fn merge(inputs: &[Stage]) -> Option<Stage> {
    if let [only] = inputs {
        return Some(*only);
    }
    let at_work = inputs.iter().find(|stage| stage.is_measured() || stage.done.is_none());
    let source =
        at_work.or_else(|| inputs.iter().find(|stage| stage.done != Some(1.0))).or(inputs.last())?.source;
    let weight: f64 = inputs.iter().map(|stage| stage.weight).sum();
    let left: f64 = inputs.iter().map(Stage::weight_left).sum();
    let is_known =
        inputs.iter().all(|stage| stage.done.is_some() || stage.weight < NEGLIGIBLE_SHARE * weight);
    let paces = inputs.iter().filter(|stage| stage.is_measured());
    let pace: f64 = paces.filter_map(|stage| Some(stage.weight_left() / stage.remaining?)).sum();
    Some(Stage {
        source,
        sink: None,
        weight,
        done: is_known.then(|| 1.0 - left / weight),
        remaining: (pace > 0.0).then(|| left / pace),
        is_single: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        SegmentWork,
        plan::{NodeFigures, NodeReadings, PlanTree},
    };

    #[test]
    fn the_time_remaining_runs_down_between_readings_but_not_to_nothing() {
        let scan = PlanNode { kind: "SeqScan".into(), ..PlanNode::default() };
        let tree = PlanTree { nodes: vec![scan], ..PlanTree::default() };
        let mut figures = NodeFigures::default();
        figures.set(Figure::Done, 40);
        figures.set(Figure::Total, 100);
        figures.set(Figure::Remaining, 60_000_000_000);
        let readings = NodeReadings::of(0, -1, [(0, figures)]);
        let sums = PlanSums::new(&tree, &readings, &SegmentWork::default());
        let after = |seconds| {
            let mut metrics = Metrics::default();
            metrics[Metric::Elapsed] = (40 + seconds) * 1_000_000_000;
            let progress = Stages::new(&sums, None).of_statement(&metrics, Duration::from_secs(seconds));
            format!("{:.2} {:.0}", progress.fraction.unwrap(), progress.remaining_seconds.unwrap())
        };
        assert_eq!([0, 10, 80].map(after), ["0.40 60", "0.40 50", "0.40 30"]);
    }
}
