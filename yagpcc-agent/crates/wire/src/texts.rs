//! A statement's texts and times as a `QueryInfo`.

use yagpcc_model::{Generator, Owner, Plan, Statement, sql::SqlText};
use yagpcc_proto::QueryInfo;

use crate::values::{generator, time};

fn cut(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].to_owned()
}

/// Makes a `QueryInfo` with only the SQL and the owner. Each text is cut to `max_bytes`.
pub fn describe_sql(sql: &SqlText, owner: &Owner, max_bytes: usize) -> QueryInfo {
    QueryInfo {
        query_id: sql.shape.id,
        query_text: cut(&sql.text, max_bytes),
        template_query_text: cut(&sql.shape.template, max_bytes),
        user_name: owner.user.clone(),
        database_name: owner.database.clone(),
        rsgname: owner.resource_group.clone(),
        resource_queue: owner.resource_queue.clone(),
        role_name: owner.role_in_effect().into(),
        application_name: owner.application.clone(),
        client_addr: owner.client_address.clone(),
        tags: sql.tags.iter().map(|(key, value)| (key.into(), value.into())).collect(),
        query_text_cut: sql.cut || sql.shortened || sql.text.len() > max_bytes,
        query_id_from_cut_text: sql.cut,
        ..QueryInfo::default()
    }
}

pub fn add_plan(info: &mut QueryInfo, plan: &Plan, analysis: &str, max_bytes: usize) {
    info.plan_id = plan.id;
    info.plan_text = cut(&plan.text, max_bytes);
    info.template_plan_text = cut(&plan.template, max_bytes);
    info.analyze_text = cut(analysis, max_bytes);
}

/// Describes a live statement. Each text is cut to `max_bytes`.
pub fn query_info(statement: &Statement, max_bytes: usize) -> QueryInfo {
    let mut info = QueryInfo {
        submit_time: Some(time(statement.submitted)),
        start_time: statement.started.map(time),
        end_time: statement.ended().map(time),
        server_query_id: statement.server_query_id,
        generator: generator(statement.generator()).into(),
        optimizer_fell_back: statement.generator() == Some(Generator::Fallback),
        ..describe_sql(&statement.sql, &statement.owner, max_bytes)
    };
    if let Some(plan) = &statement.plan {
        add_plan(&mut info, plan, &statement.analysis(), max_bytes);
    }
    info
}
