//! Decides which of a plan's constants may be shown.

use foldhash::HashSet;

use super::tree::{Detail, PlanTree};
use crate::sql::{Backslash, SqlText, TokenKind, mask_plan, tokens};

/// What stands in place of a constant that may not be shown.
const HIDDEN: &str = "?";

/// A tree as it was read, with every constant in it. The only way to its nodes conceals those.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnmaskedTree {
    tree: PlanTree,
    /// The statement has parameters, whose values the planner may have turned into constants.
    has_parameters: bool,
}

/// Which constants may be shown.
enum Shown<'a> {
    None,
    /// Those that are among these, which are given without their quotes.
    Written(HashSet<&'a str>),
    All,
}

impl<'a> Shown<'a> {
    fn for_texts(texts: &[&'a SqlText], has_parameters: bool) -> Self {
        // A plan shows a secret with nothing around it that says so, and a text may have one past its cut.
        if texts.iter().any(|sql| sql.masked || sql.cut || sql.is_missing()) {
            return Self::None;
        }
        if !has_parameters {
            return Self::All;
        }
        let literals = texts
            .iter()
            .flat_map(|sql| tokens(&sql.text, Backslash::Plain))
            .filter(|token| matches!(token.kind, TokenKind::Number | TokenKind::Text));
        Self::Written(literals.map(|token| token.text.trim_matches('\'')).collect())
    }

    fn includes(&self, constant: &str) -> bool {
        match self {
            Self::None => false,
            Self::Written(literals) => literals.contains(constant.trim_matches('\'')),
            Self::All => true,
        }
    }
}

impl Detail {
    fn conceal(&mut self, shown: &Shown) {
        for range in std::mem::take(&mut self.constants).into_iter().rev() {
            if !shown.includes(&self.text[range.clone()]) {
                self.text.replace_range(range, HIDDEN);
            }
        }
        // A view or a function can bring a credential that the statement's text does not have.
        self.text = mask_plan(&self.text).into_owned();
    }
}

impl UnmaskedTree {
    pub const fn new(tree: PlanTree, has_parameters: bool) -> Self {
        Self { tree, has_parameters }
    }

    /// The same tree, of a statement that a client has sent as `sql`. That has no parameters unless its text does, though
    /// Greenplum 6 passes the results of init plans as such.
    #[must_use]
    pub fn sent_as(mut self, sql: &SqlText) -> Self {
        self.has_parameters &=
            tokens(&sql.text, Backslash::Plain).any(|token| token.kind == TokenKind::Parameter);
        self
    }

    /// The tree as it may be shown. `texts` are the statement's, and that which the plan was made from if it is another.
    pub fn concealed(&self, texts: &[&SqlText]) -> PlanTree {
        let shown = Shown::for_texts(texts, self.has_parameters);
        let mut tree = self.tree.clone();
        for detail in tree.nodes.iter_mut().flat_map(|node| &mut node.details) {
            detail.conceal(&shown);
        }
        tree
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        plan::PlanNode,
        sql::{Analyzer, TextEnding},
    };

    /// Conceals a filter whose constants are between `«` and `»`.
    fn concealed(filter: &str, sql: &SqlText, has_parameters: bool) -> String {
        let mut detail = Detail::default();
        for (index, part) in filter.split(['«', '»']).enumerate() {
            let start = detail.text.len();
            detail.text += part;
            detail.constants.extend((index % 2 == 1).then_some(start..detail.text.len()));
        }
        let nodes = vec![PlanNode { details: vec![detail], ..PlanNode::default() }];
        let tree = UnmaskedTree::new(PlanTree { nodes, ..PlanTree::default() }, has_parameters);
        tree.concealed(&[sql]).nodes.remove(0).details.remove(0).text
    }

    #[test]
    fn a_constant_is_shown_only_where_the_statements_text_could_show_it() {
        const FILTER: &str = "((n = «7») AND (s = «'x'»::text))";
        let text = |sql: &str| Analyzer::default().analyze(sql, TextEnding::Whole);
        let plain = "select * from t where n = 7 and s = 'x'";
        assert_eq!(concealed(FILTER, &text(plain), false), "((n = 7) AND (s = 'x'::text))");
        assert_eq!(
            concealed(FILTER, &text("select * from t where n = $7 and s = 'x'"), true),
            "((n = ?) AND (s = 'x'::text))"
        );
        for sql in [
            Analyzer::redacting().analyze(plain, TextEnding::Whole),
            Analyzer::default().analyze(plain, TextEnding::Cut),
            text("select * from t where password = 'x'"),
            SqlText::default(),
        ] {
            assert_eq!(concealed(FILTER, &sql, false), "((n = ?) AND (s = ?::text))", "{sql:?}");
        }
        let from_a_view = concealed("(pgp_sym_decrypt(b, «'hush'»::text) = s)", &text("table v"), false);
        assert!(!from_a_view.contains("hush"), "{from_a_view}");
        for operator in
            ["=", "<>", "~~", "!~~", "~~*", "!~~*", "~", "!~", "~*", "!~*", "^@", "IS DISTINCT FROM"]
        {
            let shown =
                concealed(&format!("((api_token)::text {operator} «'hush'»::text)"), &text("table v"), false);
            assert!(!shown.contains("hush"), "{shown}");
        }
    }
}
