//! What a piece of SQL does, for `sql(…)` in a condition. What cannot be parsed is never a read.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde::Serialize;
use sqlparser::ast::{
    BinaryOperator, Expr, ObjectName, Query, Select, Statement, TableFactor, Visit, Visitor,
    visit_expressions,
};
use sqlparser::dialect::{Dialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

#[derive(Debug, Default, Serialize)]
pub(crate) struct Analysis {
    read_only: bool,
    /// The first word of each statement, nested ones too, in lower case; or `unknown`.
    kinds: BTreeSet<String>,
    /// An `UPDATE` or `DELETE` that may touch every row, a `TRUNCATE`, or something unknown.
    unbounded: bool,
    tables: BTreeSet<String>,
}

/// Databases disagree on quotes and comments, so the text is read as each would, and all readings count.
pub(crate) fn analyse(sql: &str) -> Analysis {
    let dialects: [&dyn Dialect; 3] = [&PostgreSqlDialect {}, &MySqlDialect {}, &SQLiteDialect {}];
    let is_parsable = sql.len() <= 1 << 20 && !sql.contains("/*!") && !sql.contains("/*M!");
    let readings: Vec<_> = dialects
        .into_iter()
        .filter(|_| is_parsable)
        .filter_map(|dialect| Some((dialect, Tokenizer::new(dialect, sql).tokenize().ok()?)))
        // Long chains of operators make a tree too deep to walk.
        .filter(|(_, tokens)| tokens.iter().filter(|token| may_nest(token)).count() <= 2000)
        .filter_map(|(dialect, tokens)| Parser::new(dialect).with_tokens(tokens).parse_statements().ok())
        .collect();
    let mut analysis = Analysis { read_only: true, ..Analysis::default() };
    for statements in &readings {
        let _ = statements.visit(&mut analysis);
    }
    // A database that cannot read all of it may still run the statements before the one that it cannot.
    let may_hide_more = readings.len() < dialects.len() && sql.trim_end().trim_end_matches(';').contains(';');
    if analysis.kinds.is_empty() || may_hide_more {
        analysis.kinds.insert("unknown".into());
        (analysis.read_only, analysis.unbounded) = (false, true);
    }
    analysis
}

/// Anything but a name, a value or a list's punctuation could add a level to the tree.
fn may_nest(token: &Token) -> bool {
    use Keyword::{DEFAULT, FALSE, NULL, NoKeyword, TRUE};
    match token {
        Token::Word(word) => ![NoKeyword, NULL, TRUE, FALSE, DEFAULT].contains(&word.keyword),
        Token::Whitespace(_) | Token::Comma | Token::LParen | Token::RParen => false,
        Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) => false,
        _ => true,
    }
}

impl Visitor for Analysis {
    type Break = ();

    fn pre_visit_statement(&mut self, statement: &Statement) -> ControlFlow<()> {
        let kind = match statement {
            Statement::Query(_) => "select".to_owned(),
            other => other.to_string().split_whitespace().next().unwrap_or_default().to_lowercase(),
        };
        self.read_only &= ["select", "explain", "show", "describe", "desc"].contains(&kind.as_str());
        self.unbounded |= match statement {
            Statement::Delete(delete) => !delete.selection.as_ref().is_some_and(narrows),
            Statement::Update(update) => !update.selection.as_ref().is_some_and(narrows),
            _ => kind == "truncate",
        };
        if let Statement::Drop { names, .. } = statement {
            self.tables.extend(names.iter().map(plain));
        }
        self.kinds.insert(kind);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.read_only &= query.locks.is_empty();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        self.read_only &= select.into.is_none();
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &ObjectName) -> ControlFlow<()> {
        self.tables.insert(plain(name));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. } = table {
            self.read_only &= is_pure(name);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expression: &Expr) -> ControlFlow<()> {
        if let Expr::Function(function) = expression {
            self.read_only &= is_pure(&function.name);
        }
        ControlFlow::Continue(())
    }
}

/// Whether a `WHERE` depends on the row at all: `1 = 1` and `id = id` do not.
fn narrows(condition: &Expr) -> bool {
    match condition {
        Expr::Nested(inner) => narrows(inner),
        Expr::BinaryOp { left, op: BinaryOperator::Or, right } => narrows(left) && narrows(right),
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => narrows(left) || narrows(right),
        Expr::BinaryOp { left, right, .. } if left.to_string().eq_ignore_ascii_case(&right.to_string()) => {
            false
        }
        _ => {
            let is_column = |inner: &Expr| {
                if matches!(inner, Expr::Identifier(_) | Expr::CompoundIdentifier(_)) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            visit_expressions(condition, is_column).is_break()
        }
    }
}

fn plain(name: &ObjectName) -> String {
    name.to_string().to_lowercase().replace(['"', '`', '[', ']'], "")
}

/// Any other function may write, as `setval` and `pg_terminate_backend` do.
fn is_pure(name: &ObjectName) -> bool {
    const PURE: &str = "abs array array_agg avg bool_and bool_or ceil char_length coalesce concat concat_ws count current_date current_time \
        current_timestamp date date_format date_part date_trunc datetime day dense_rank first_value floor generate_series greatest \
        group_concat if ifnull iif instr json_agg json_array json_build_object json_each json_extract json_object jsonb_agg \
        jsonb_build_object julianday lag last_value lead least left length lower lpad ltrim max min mod month now ntile nullif power \
        printf random rank replace right round row_number rpad rtrim split_part sqrt stddev strftime string_agg substr substring sum \
        time to_char to_date to_json total trim trunc typeof unnest upper version year";
    let name = plain(name);
    PURE.split_whitespace().any(|pure| pure == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_chain_of_any_operator_is_unknown() {
        for operator in ["xor", "+", "div", "collate"] {
            let analysis = analyse(&format!("select 1{}", format!(" {operator} a").repeat(50_000)));
            assert!(analysis.kinds.contains("unknown"), "{operator}");
        }
    }

    #[test]
    fn reads_are_told_from_all_else() {
        for sql in [
            "select count(*) from t where note = 'drop table t; --';",
            "WITH a AS (SELECT 1) SELECT * FROM a",
            "select a::text from t",
            "explain select 1",
        ] {
            assert!(analyse(sql).read_only, "{sql}");
        }
        for sql in [
            "select 1; drop table t",
            "with gone as (delete from t returning *) select * from gone",
            "explain analyze delete from t",
            "select * into copy from t",
            "select setval('s', 1)",
            "select * from dblink_exec('x')",
            "select * from t for update",
            r"select 'a\'; drop table t; --'",
            "select 1 /*! ; drop table t */",
            "pragma writable_schema = 1",
            "selec 1",
            "",
            &format!("select {}1", "1+".repeat(100_000)),
        ] {
            assert!(!analyse(sql).read_only, "{sql:.80}");
        }
    }

    #[test]
    fn a_write_to_every_row_is_unbounded() {
        for (sql, expected) in [
            ("delete from t", true),
            ("DELETE FROM t WHERE (1=1)", true),
            ("update t set a = 1 where id = 3 or true", true),
            ("delete from t where id = id", true),
            ("truncate t", true),
            ("delete from t where id = 3 and 1 = 1", false),
            ("insert into t values (1)", false),
        ] {
            assert_eq!(analyse(sql).unbounded, expected, "{sql}");
        }
        let dropped = analyse("DROP TABLE \"Users\"");
        assert!(dropped.kinds.contains("drop") && dropped.tables.contains("users"));
    }
}
