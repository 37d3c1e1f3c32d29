//! Decides whether a round trip of several executions is a batch of one statement, or a mixed pipeline.

use yagpcc_common::limit;
use yagpcc_model::sql::{Analyzer, SqlText, TextEnding};

use super::{
    requests::{RequestedShape, Requests},
    tags::TagCounts,
    transcript::{Companion, Member, ReplyExtent, TripContent},
};
use crate::texts::TextReader;

/// A request that was not all seen passes for a batch if this many executions at its end have one shape.
const MIN_SEEN_OF_BATCH: u64 = 4;
/// This stands in a listing for the statements that were not seen.
const UNSEEN: &str = "...";

/// A round trip that has asked for more than one execution.
pub struct Pipeline {
    pub requests: Requests,
    pub tags: TagCounts,
    /// How many executions the reply shows to have ended well.
    pub ended: u64,
    pub has_failed: bool,
    pub extent: ReplyExtent,
}

impl Pipeline {
    /// `content` comes in with the statement of the last message that the backend worked on.
    pub fn describe(self, content: &mut TripContent, texts: &mut TextReader) {
        let Self { mut requests, tags, ended, has_failed, extent } = self;
        // After an error the server skips the rest. One in the commit comes after the last execution.
        let has_failed_in_commit = has_failed && requests.executions == ended && !requests.is_partial;
        let ran = match has_failed {
            true if has_failed_in_commit => ended,
            true => ended + 1,
            false => ended.max(requests.executions),
        };
        let is_all_seen = requests.executions >= ran && !requests.is_partial && extent != ReplyExtent::End;
        // The reply tells a leading `BEGIN`, even one that was prepared under a name that is not known.
        let is_all_named = requests.lists_all_in(u64::from(tags.begins && is_all_seen)..ran);
        let mut shapes = std::mem::take(&mut requests.shapes);
        shapes.retain(|shape| shape.places.first < ran || !is_all_seen);

        let mut calls = ran;
        if tags.begins && ran > 1 {
            let is_listed = is_all_seen && shapes.first().is_some_and(|first| first.places.first == 0);
            let sql = if is_listed {
                shapes[0].sql.clone()
            } else {
                texts.analyzer.analyze("BEGIN", TextEnding::Whole)
            };
            shapes.retain(|shape| shape.sql.shape.id != sql.shape.id || shape.places.count > 1);
            content.companions.push(Companion { sql, calls: 1, rows: 0 });
            calls -= 1;
        }
        let mut statements: Vec<_> = shapes.iter().map(|shape| shape.sql.clone()).collect();
        let last = &content.sql;
        let is_last_listed = statements.iter().any(|sql| sql.shape.id == last.shape.id || sql.matches(last));
        let is_certain = is_all_seen && is_all_named;
        if statements.is_empty() || (!is_certain && !is_last_listed && !last.cut) {
            statements.push(last.clone());
        }

        content.is_several = calls > 1;
        let seen = requests.executions + requests.reported;
        let looks_like_batch = is_all_named && !tags.is_mixed && seen >= MIN_SEEN_OF_BATCH;
        let may_be_one_shape = is_certain || calls == 1 || looks_like_batch;
        if statements.len() > 1 || !may_be_one_shape {
            if !is_certain {
                statements.insert(0, SqlText { text: UNSEEN.into(), ..SqlText::default() });
            }
            let mut listing = list(&statements, TextEnding::from_cut(!is_certain), texts.analyzer);
            // The statements have been masked already, so the listing's own analysis has found no credential. An
            // error can quote one of the last statement, even if that is not listed.
            for sql in statements.iter().chain([last]) {
                listing.masked |= sql.masked;
                listing.hidden = listing.hidden.union(&sql.hidden);
            }
            content.sql = listing;
            content.is_batch = true;
            let are_rows_known =
                is_certain && tags.tags == requests.executions && requests.order.len() as u64 == tags.tags;
            let member = |shape: RequestedShape| {
                let each = requests.order.iter().zip(&tags.rows_in_order);
                let own = each.filter(|(id, _)| **id == Some(shape.sql.shape.id));
                let rows =
                    are_rows_known.then(|| own.fold(0, |sum: u64, (_, rows)| sum.saturating_add(*rows)));
                Member { sql: shape.sql, calls: shape.places.count, rows }
            };
            content.members = shapes.into_iter().map(member).collect();
            return;
        }
        content.sql = statements.swap_remove(0);
        content.is_batch = !is_certain && calls > 1;
        if !has_failed {
            content.calls = calls;
        } else if calls > 1 {
            content.companions.push(Companion {
                sql: content.sql.clone(),
                calls: calls - 1,
                rows: tags.rows,
            });
        }
    }
}

/// Joins the statements. With [`TextEnding::Cut`], the pipeline has held others that are not known.
fn list(statements: &[SqlText], mut ending: TextEnding, analyzer: &mut Analyzer) -> SqlText {
    let mut text = String::new();
    for sql in statements {
        if text.len() + sql.text.len() > limit::TEXT {
            ending = TextEnding::Cut;
            break;
        }
        if !text.is_empty() {
            let may_end_in_comment = text.lines().next_back().is_some_and(|line| line.contains("--"));
            text.push_str(if may_end_in_comment { "\n;\n" } else { ";\n" });
        }
        text.push_str(sql.text.trim_end_matches(|last: char| last == ';' || last.is_whitespace()));
        if sql.cut {
            // It may stop inside a string, which would take in whatever follows.
            ending = TextEnding::Cut;
            break;
        }
    }
    analyzer.analyze(&text, ending)
}
