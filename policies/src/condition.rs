//! `when`: a CEL expression over a call. This is the only module that knows CEL.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use cel::common::ast::{EntryExpr, Expr, LiteralValue};
use cel::extractors::This;
use cel::{Context, Env, ExecutionError, IdedExpr, Program, RuntimeOptions};
use regex::Regex;
use serde_json::Value;

use crate::call::Reading;
use crate::section::Text;
use crate::{Args, Mistake};

pub(crate) struct Condition {
    program: Program,
    functions: Context<'static, 'static>,
    variables: Vec<&'static str>,
    /// Each `args.field` and `query.field` that the expression names.
    fields: Vec<(&'static str, String)>,
    /// A JSON Pointer to each argument that it passes to `int`.
    counted: Vec<String>,
}

impl Condition {
    pub(crate) fn compile(text: &Text) -> Result<Self, Mistake> {
        let condition = Self::compile_value(text)?;
        if condition.variables.is_empty()
            && condition.program.execute(&condition.functions) != Ok(cel::Value::Bool(true))
        {
            return Err(Mistake::new(text.span(), "this condition is never true"));
        }
        Ok(condition)
    }

    /// An expression of any type.
    pub(crate) fn compile_value(text: &Text) -> Result<Self, Mistake> {
        let mistake = |message: String| Mistake::new(text.span(), message);
        if text.get_ref().len() > MAX_SOURCE_BYTES {
            return Err(mistake(format!("a condition is at most {MAX_SOURCE_BYTES} bytes long")));
        }
        let program = ENVIRONMENT.compile(text.get_ref()).map_err(|errors| {
            let cause =
                errors.errors.first().map(|error| error.msg.split(" expecting").next().unwrap_or_default());
            mistake(format!("this is not a CEL expression: {}", cause.unwrap_or_default()))
                .help(r#"write it like `has(args.amount) && int(args.amount) <= 5000`; compare with `==`"#)
        })?;
        let references = program.references();
        let mut variables = Vec::new();
        for name in references.variables().into_iter().filter(|name| !TYPE_NAMES.contains(name)) {
            let known = VARIABLES.into_iter().find(|known| *known == name);
            variables.push(known.ok_or_else(|| Mistake::unknown(text.span(), "name", name, VARIABLES))?);
        }
        let is_known = |name: &&str| {
            !name.starts_with(char::is_alphabetic)
                || ["matches", "sql"].contains(name)
                || ENVIRONMENT.function(name).is_some()
        };
        if let Some(name) = references.functions().into_iter().find(|name| !is_known(name)) {
            return Err(Mistake::unknown(text.span(), "function", name, COMMON_FUNCTIONS));
        }
        let mut survey = Survey::default();
        survey.visit(program.expression()).map_err(mistake)?;
        let mut functions = Context::with_env(Arc::clone(&ENVIRONMENT));
        let regexes = survey.regexes;
        let matches = move |This(text): This<Arc<String>>, pattern: Arc<String>| {
            regexes.get(pattern.as_str()).is_some_and(|regex| regex.is_match(&text))
        };
        functions.add_function("matches", matches).map_err(|error| mistake(error.to_string()))?;
        let sql = |text: Arc<String>| {
            Ok::<_, ExecutionError>(convert(
                &serde_json::to_value(crate::sql::analyse(&text)).unwrap_or_default(),
            ))
        };
        functions.add_function("sql", sql).map_err(|error| mistake(error.to_string()))?;
        Ok(Self { program, functions, variables, fields: survey.fields, counted: survey.counted })
    }

    pub(crate) fn reads_args(&self) -> bool {
        self.reads("args")
    }

    pub(crate) fn reads(&self, variable: &str) -> bool {
        self.variables.contains(&variable)
    }

    /// An error says why there is no answer, without quoting the call.
    pub(crate) fn holds(&self, reading: &Reading<'_>, converted: &ConvertedArgs) -> Result<bool, String> {
        match self.evaluate(reading, converted)? {
            cel::Value::Bool(holds) => Ok(holds),
            other => Err(format!("it gave a value of type {}, not true or false", other.type_of())),
        }
    }

    pub(crate) fn whole_number(&self, reading: &Reading<'_>) -> Result<i64, String> {
        match self.evaluate(reading, &ConvertedArgs::new())? {
            cel::Value::Int(number) => Ok(number),
            other => Err(format!("it gave a value of type {}, not a whole number", other.type_of())),
        }
    }

    fn evaluate(&self, reading: &Reading<'_>, converted: &ConvertedArgs) -> Result<cel::Value, String> {
        self.check_fields(reading)?;
        // `int` would drop the fraction, so that 50.9 passed for 50.
        let number_at = |pointer: &String| reading.args.json()?.pointer(pointer)?.as_f64();
        if self.counted.iter().filter_map(number_at).any(|number| number.fract() != 0.0) {
            return Err("`int` was given a number that is not whole; `double` takes any".into());
        }
        let mut scope = self.functions.new_inner_scope();
        for name in &self.variables {
            scope.add_variable_from_value(*name, bind(name, reading, converted)?);
        }
        match self.program.execute(&scope) {
            Ok(value) => Ok(value),
            Err(ExecutionError::NoSuchKey(key)) => {
                Err(format!("the call has no `{key:.60}`; test for it with `has(…)`"))
            }
            Err(
                error @ (ExecutionError::NoSuchOverload(_) | ExecutionError::IterationBudgetExceeded { .. }),
            ) => Err(error.to_string()),
            Err(ExecutionError::FunctionError { function, .. }) => {
                Err(format!("`{function}` cannot take the value that it was given"))
            }
            Err(_) => Err("a value in the call is not of the type that the condition needs".into()),
        }
    }

    /// A server may take a field from somewhere that the condition is not looking: from a key in
    /// another letter case, from the query in place of the body, or from a second occurrence.
    fn check_fields(&self, reading: &Reading<'_>) -> Result<(), String> {
        for (variable, field) in &self.fields {
            let is_alike = |key: &str| {
                key.to_lowercase() == field.to_lowercase() || key.to_uppercase() == field.to_uppercase()
            };
            let query = reading.call.http.iter().flat_map(|http| http.query_pairs());
            let in_query: Vec<_> =
                query.map(|(key, _)| key).filter(|key| is_alike(key.trim_end_matches("[]"))).collect();
            let is_ambiguous = if *variable == "query" {
                in_query.len() > 1 || in_query.iter().any(|key| key != field)
            } else {
                let mut keys = reading
                    .args
                    .json()
                    .and_then(Value::as_object)
                    .into_iter()
                    .flat_map(|object| object.keys());
                let is_write = reading.method.is_some_and(|method| !matches!(method, "GET" | "HEAD"));
                (is_write && !in_query.is_empty()) || keys.any(|key| key != field && is_alike(key))
            };
            if is_ambiguous {
                return Err(format!(
                    "the call gives `{field}` twice, in another letter case, or outside `{variable}`"
                ));
            }
        }
        Ok(())
    }
}

/// A reading's arguments as a CEL value, made when a condition first needs them.
pub(crate) type ConvertedArgs = OnceCell<cel::Value>;

fn bind(name: &str, reading: &Reading<'_>, converted: &ConvertedArgs) -> Result<cel::Value, String> {
    let call = reading.call;
    let http = call.http.as_ref();
    let text = match name {
        "agent" => Some(&*call.agent),
        "run" => Some(&*call.run),
        "host" => http.map(|http| http.endpoint.host.as_str()),
        "method" => reading.method,
        "path" => reading.path,
        "server" => call.server(),
        "tool" => call.tool(),
        "operation" => Some(&*call.operation),
        "effect" => Some(reading.effect.into()),
        "risk" => return Ok(cel::Value::Int(call.risk.into())),
        "query" => {
            let pairs = http.into_iter().flat_map(|http| http.query_pairs().into_owned());
            return Ok(pairs.collect::<HashMap<_, _>>().into());
        }
        "headers" => {
            let mut joined = HashMap::<String, String>::new();
            for (name, value) in http.into_iter().flat_map(|http| &http.headers) {
                let value = String::from_utf8_lossy(value.as_bytes());
                joined
                    .entry(name.to_string())
                    .and_modify(|all| all.extend([", ", &value]))
                    .or_insert_with(|| value.to_string());
            }
            return Ok(joined.into());
        }
        _ => {
            return match reading.args {
                Args::None => Ok(HashMap::<String, String>::new().into()),
                Args::Json(value) => Ok(converted.get_or_init(|| convert(value)).clone()),
                Args::Unreadable(reason) => Err(format!("it needs `args`, but {reason}")),
            };
        }
    };
    Ok(text.unwrap_or_default().into())
}

/// Whole numbers become `int`, as a person writing `args.count + 1` expects.
fn convert(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => cel::Value::Bool(*flag),
        Value::Number(number) => number
            .as_i64()
            .map_or_else(|| cel::Value::Float(number.as_f64().unwrap_or(f64::NAN)), cel::Value::Int),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(convert).collect::<Vec<_>>().into(),
        Value::Object(members) => members
            .iter()
            .map(|(key, member)| (key.clone(), convert(member)))
            .collect::<HashMap<_, _>>()
            .into(),
    }
}

/// What an expression says that is worth knowing before it runs.
#[derive(Default)]
struct Survey {
    regexes: HashMap<String, Regex>,
    counted: Vec<String>,
    fields: Vec<(&'static str, String)>,
}

impl Survey {
    fn visit(&mut self, node: &IdedExpr) -> Result<(), String> {
        let children: Vec<&IdedExpr> = match &node.expr {
            Expr::Select(select) => {
                self.field(&select.operand, &select.field)?;
                vec![&select.operand]
            }
            Expr::Call(call) => {
                match (call.func_name.as_str(), call.args.as_slice()) {
                    ("matches", [.., pattern]) => {
                        let pattern =
                            literal(pattern).ok_or("`matches` takes a regular expression in quotes")?;
                        let regex = Regex::new(pattern)
                            .map_err(|error| format!("this is not a regular expression: {error}"))?;
                        self.regexes.insert(pattern.to_owned(), regex);
                    }
                    ("int", [operand]) => self.counted.extend(pointer_into_args(operand)),
                    ("_[_]", [operand, key]) | ("@in", [key, operand]) => {
                        literal(key).map_or(Ok(()), |key| self.field(operand, key))?
                    }
                    _ => {}
                }
                call.target.as_deref().into_iter().chain(&call.args).collect()
            }
            Expr::Comprehension(each) => {
                vec![&each.iter_range, &each.loop_cond, &each.loop_step, &each.result]
            }
            Expr::List(list) => list.elements.iter().collect(),
            Expr::Map(map) => {
                let entries = map.entries.iter().map(|entry| &entry.expr);
                entries
                    .flat_map(|entry| {
                        if let EntryExpr::MapEntry(pair) = entry {
                            vec![&pair.key, &pair.value]
                        } else {
                            Vec::new()
                        }
                    })
                    .collect()
            }
            Expr::Struct(_) | Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
        };
        children.into_iter().try_for_each(|child| self.visit(child))
    }

    fn field(&mut self, operand: &IdedExpr, field: &str) -> Result<(), String> {
        let Expr::Ident(variable) = &operand.expr else { return Ok(()) };
        if variable == "headers" && field != field.to_lowercase() {
            return Err(format!("header names are lower case here: write `{}`", field.to_lowercase()));
        }
        self.fields.extend(
            ["args", "query"]
                .into_iter()
                .find(|known| known == variable)
                .map(|known| (known, field.to_owned())),
        );
        Ok(())
    }
}

fn pointer_into_args(node: &IdedExpr) -> Option<String> {
    let (operand, key) = match &node.expr {
        Expr::Ident(name) => return (name == "args").then(String::new),
        Expr::Select(select) => (&*select.operand, select.field.as_str()),
        Expr::Call(call) if call.func_name == "_[_]" => (call.args.first()?, literal(call.args.get(1)?)?),
        _ => return None,
    };
    Some(format!("{}/{}", pointer_into_args(operand)?, key.replace('~', "~0").replace('/', "~1")))
}

fn literal(node: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.inner()) } else { None }
}

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // Fails only on a clash of names. The functions would then be reported as unknown.
    let _ = environment.add_extension(cel::extensions::strings);
    environment.set_options(RuntimeOptions::default().with_max_iterations(100_000));
    Arc::new(environment)
});

const MAX_SOURCE_BYTES: usize = 4096;
const VARIABLES: [&str; 13] = [
    "agent",
    "args",
    "effect",
    "headers",
    "host",
    "method",
    "operation",
    "path",
    "query",
    "risk",
    "run",
    "server",
    "tool",
];
const TYPE_NAMES: [&str; 10] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const COMMON_FUNCTIONS: [&str; 15] = [
    "sql",
    "has",
    "size",
    "int",
    "double",
    "string",
    "contains",
    "startsWith",
    "endsWith",
    "matches",
    "lowerAscii",
    "all",
    "exists",
    "filter",
    "map",
];
