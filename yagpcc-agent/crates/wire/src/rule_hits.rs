//! The hits of rules.

use yagpcc_model::{HitFigure, RuleHit};
use yagpcc_proto::ext::v1 as ext;

use crate::{values::time, waits::brief_query};

fn figure(figure: &HitFigure) -> ext::RuleFigure {
    ext::RuleFigure {
        name: figure.name.clone(),
        value: figure.value,
        threshold: figure.threshold,
        unit: figure.unit.name().into(),
        bound: figure.bound.name().into(),
    }
}

pub fn rule_hit(hit: &RuleHit) -> ext::RuleHit {
    ext::RuleHit {
        time: Some(time(hit.time)),
        rule: hit.rule.clone(),
        action: hit.action.clone(),
        outcome: hit.outcome.name().into(),
        reason: hit.reason.clone(),
        statement: Some(brief_query(hit.key, &hit.sql)),
        pid: hit.pid.into(),
        user: hit.owner.user.clone(),
        database: hit.owner.database.clone(),
        application_name: hit.owner.application.clone(),
        client_addr: hit.owner.client_address.clone(),
        figures: hit.figures.iter().map(figure).collect(),
        profile_id: hit.profile_id,
    }
}
