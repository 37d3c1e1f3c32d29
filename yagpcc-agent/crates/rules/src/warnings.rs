//! Finds what is valid in a rule, and yet cannot work on the servers that are running.

use foldhash::HashSet;
use yagpcc_model::{Level, Metric, MetricSet, ResourceManager, RoleDirectory};
use yagpcc_store::{KnownServer, Store};

use crate::definition::{Action, Measure, Rule};

const MAX_PER_RULE: usize = 5;

/// What polling does not measure of a running statement.
const NOT_POLLED: MetricSet = MetricSet::SERVER_COUNTERS
    .with(MetricSet::INHERITED)
    .with(MetricSet::NETWORK)
    .with(MetricSet::of(&[Metric::Rows, Metric::StartupTime]));

/// What the servers of this host have, any one of them being enough.
struct Site<'a> {
    directories: Vec<&'a RoleDirectory>,
    roles: HashSet<&'a [u8]>,
    has_greenplum: bool,
    has_probes: bool,
    is_only_polled: bool,
}

impl Site<'_> {
    /// A name that is not ASCII is left out, since its bytes depend on the database that it is read in.
    fn lacks_role(&self, name: &str) -> bool {
        name.is_ascii() && !self.roles.contains(name.as_bytes())
    }

    fn lacks_group(&self, name: &str) -> bool {
        let mut groups = self.directories.iter().flat_map(|directory| directory.resources.values());
        name.is_ascii() && !groups.any(|group| group == name.as_bytes())
    }

    fn of_names(&self, rule: &Rule) -> Vec<String> {
        let mut found = Vec::new();
        if rule.matching.has_redacted_tag() || rule.except.has_redacted_tag() {
            found.push(
                "a tag cannot be seen under --redact-constants, so whoever may have it is left alone".into(),
            );
        }
        for (key, values) in rule.matching.given.iter().chain(&rule.except.given) {
            for name in values.iter().filter(|name| !name.contains('*')) {
                match &**key {
                    "user" if self.lacks_role(name) => found.push(format!("there is no user {name:?}")),
                    "resource_group" if self.lacks_group(name) => {
                        found.push(format!("there is no resource group or queue {name:?}"));
                    }
                    _ => {}
                }
            }
        }
        found
    }

    fn of_condition(&self, name: &str, measure: Measure) -> Option<String> {
        let is_greenplums = matches!(measure, Measure::Skew | Measure::Slices)
            || matches!(measure, Measure::Metric(metric) if MetricSet::NETWORK.contains(metric));
        if is_greenplums && !self.has_greenplum {
            return Some(format!("only Greenplum has {name}"));
        }
        let is_unmeasured =
            self.is_only_polled && matches!(measure, Measure::Metric(metric) if NOT_POLLED.contains(metric));
        is_unmeasured.then(|| format!("{name} is not measured at the level procfs"))
    }

    fn of_action(&self, action: &Action) -> Option<String> {
        let has_groups =
            self.directories.iter().any(|directory| directory.manager == ResourceManager::Groups);
        match action {
            Action::Move(_) if !has_groups => {
                Some("move needs Greenplum with resource groups turned on".into())
            }
            Action::Move(group) if self.lacks_group(group) => {
                Some(format!("there is no resource group {group:?} to move to"))
            }
            Action::Profile if !self.has_probes => {
                Some("profile needs eBPF, which this agent is not using".into())
            }
            _ => None,
        }
    }
}

/// Returns a sentence for each such thing. There are none until some server's roles have been read.
pub fn warnings<'a>(rules: impl IntoIterator<Item = &'a Rule>, store: &Store) -> Vec<String> {
    let servers = || store.servers().iter().filter(|server| server.info.takes_clients());
    let directories: Vec<_> =
        servers().filter_map(KnownServer::roles).filter(|directory| !directory.roles.is_empty()).collect();
    let site = Site {
        roles: directories
            .iter()
            .flat_map(|directory| directory.roles.values())
            .map(|role| &*role.name)
            .collect(),
        directories,
        has_greenplum: servers().any(|server| server.info.is_greenplum()),
        has_probes: servers().any(|server| server.info.probed),
        is_only_polled: servers().all(|server| store.servers().level_of(&server.info) == Level::Procfs),
    };
    if site.directories.is_empty() {
        return Vec::new();
    }
    let mut warnings = Vec::new();
    for rule in rules {
        let of_conditions = rule.conditions.iter().filter_map(|it| site.of_condition(&it.name, it.measure));
        let found = site.of_names(rule).into_iter().chain(of_conditions).chain(site.of_action(&rule.action));
        warnings
            .extend(found.take(MAX_PER_RULE).map(|warning| format!("In the rule {}, {warning}.", rule.name)));
    }
    warnings
}
