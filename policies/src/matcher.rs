//! The matchers that rules and limits share. All that are given must match.

use strum::VariantNames;
use toml::Spanned;

use crate::call::Reading;
use crate::condition::{Condition, ConvertedArgs};
use crate::path::PathPattern;
use crate::section::{MatcherKeys, Strings};
use crate::{Effect, HostPattern, Mistake, Pattern, nearest};

/// An empty list matches everything.
pub(crate) struct Matcher {
    pub(crate) agent: Vec<Pattern>,
    pub(crate) host: Vec<HostPattern>,
    pub(crate) method: Vec<Pattern>,
    pub(crate) path: Vec<PathPattern>,
    pub(crate) server: Vec<Pattern>,
    pub(crate) tool: Vec<Pattern>,
    pub(crate) program: Vec<Pattern>,
    pub(crate) operation: Vec<Pattern>,
    pub(crate) effect: Vec<Pattern>,
    pub(crate) when: Option<Condition>,
    /// What it matches is priced by its arguments, or shown to a person with them.
    pub(crate) passes_args_on: bool,
}

/// Doubt about a spelling counts against a permission, and for a restriction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Permit,
    Restrict,
}

impl Matcher {
    /// `operations` are all the names that a call can be given.
    pub(crate) fn compile(keys: &MatcherKeys<'_>, operations: &[&str]) -> Result<Self, Mistake> {
        if let (Some(server), true) =
            (keys.server, [keys.host, keys.method, keys.path].iter().any(|key| key.is_some()))
        {
            return Err(Mistake::new(server.span(), "this can never match: a wrapped server's calls have no host, method or path")
                .help("use `server` and `tool` for a wrapped server, and `host` and `tool` for one reached through the proxy"));
        }
        let plain = |text: &str, _| Ok(Pattern::new(text));
        Ok(Self {
            agent: each(keys.agent, plain)?,
            host: each(keys.host, host)?,
            method: each(keys.method, method)?,
            path: each(keys.path, path)?,
            server: each(keys.server, plain)?,
            tool: each(keys.tool, plain)?,
            program: each(keys.program, |text, _| Ok(Pattern::new(crate::shell::program_name(text))))?,
            operation: each(keys.operation, |text, span| one_of(text, span, "operation", operations))?,
            effect: each(keys.effect, |text, span| {
                one_of(&text.to_lowercase(), span, "effect", Effect::VARIANTS)
            })?,
            when: keys.when.as_ref().map(Condition::compile).transpose()?,
            passes_args_on: false,
        })
    }

    pub(crate) fn matches(
        &self,
        reading: &Reading<'_>,
        purpose: Purpose,
        args: &ConvertedArgs,
    ) -> Result<bool, String> {
        // A restriction on `rm` covers `./rm` too; a permission for `git` does not cover `./git`.
        let is_program = |pattern: &Pattern, name: &str| {
            pattern.matches(name)
                || (purpose == Purpose::Restrict
                    && name.rsplit('/').next().is_some_and(|name| pattern.matches(name)))
        };
        let program = reading.call.program.as_ref().map(|program| program.name.as_str());
        if !self.matches_place(reading, purpose)
            || !self.matches_action(reading)
            || !any(&self.program, program, is_program)
        {
            return Ok(false);
        }
        self.when.as_ref().map_or(Ok(true), |when| when.holds(reading, args))
    }

    /// Who calls, and where: all that is known before the body is read.
    pub(crate) fn matches_place(&self, reading: &Reading<'_>, purpose: Purpose) -> bool {
        let call = reading.call;
        let path_matches = |pattern: &PathPattern, path| match purpose {
            Purpose::Permit => pattern.matches(path, reading.path_is_loose),
            Purpose::Restrict => pattern.covers(path),
        };
        any(&self.agent, Some(&*call.agent), Pattern::matches)
            && any(&self.host, call.http.as_ref().map(|http| &http.endpoint), HostPattern::matches)
            && any(&self.method, reading.method, Pattern::matches)
            && any(&self.path, reading.path, path_matches)
            && any(&self.server, call.server(), Pattern::matches)
    }

    /// What the call does.
    pub(crate) fn matches_action(&self, reading: &Reading<'_>) -> bool {
        any(&self.tool, reading.call.tool(), Pattern::matches)
            && any(&self.operation, Some(&*reading.call.operation), Pattern::matches)
            && any(&self.effect, Some(reading.effect.into()), Pattern::matches)
    }

    /// Before the body is read, the operation is known only to be this one or an MCP one.
    pub(crate) fn may_match_operation(&self, reading: &Reading<'_>) -> bool {
        any(&self.operation, Some(&*reading.call.operation), Pattern::matches)
    }

    pub(crate) fn speaks_of_programs(&self) -> bool {
        !self.program.is_empty()
            || self.operation.iter().any(|operation| operation.as_str().starts_with("shell."))
    }

    pub(crate) fn may_match_mcp(&self) -> bool {
        self.speaks_of_mcp() || (self.operation.is_empty() && self.program.is_empty())
    }

    /// Whether it reads a body or a tool's arguments. A program's are never an HTTP request's.
    pub(crate) fn reads_args(&self) -> bool {
        self.program.is_empty()
            && (self.passes_args_on || self.when.as_ref().is_some_and(Condition::reads_args))
    }

    /// Whether it says anything that only an MCP call can match.
    pub(crate) fn speaks_of_mcp(&self) -> bool {
        !self.tool.is_empty()
            || self.operation.iter().any(|operation| operation.as_str().starts_with("mcp."))
            || self.when.as_ref().is_some_and(|when| when.reads("tool"))
    }
}

fn any<P, V: Copy>(patterns: &[P], value: Option<V>, matches: impl Fn(&P, V) -> bool) -> bool {
    patterns.is_empty() || value.is_some_and(|value| patterns.iter().any(|pattern| matches(pattern, value)))
}

type Span = std::ops::Range<usize>;

pub(crate) fn each<T>(
    key: &Option<Spanned<Strings>>,
    compile: impl Fn(&str, Span) -> Result<T, Mistake>,
) -> Result<Vec<T>, Mistake> {
    let Some(key) = key else { return Ok(Vec::new()) };
    let texts = &key.get_ref().0;
    if texts.is_empty() || texts.iter().any(String::is_empty) {
        return Err(Mistake::new(key.span(), "this can never match: it is empty")
            .help("leave the key out to match everything"));
    }
    texts.iter().map(|text| compile(text, key.span())).collect()
}

pub(crate) fn host(text: &str, span: Span) -> Result<HostPattern, Mistake> {
    if text.contains('/') {
        let host =
            text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default();
        return Err(Mistake::new(span, "a host has no scheme, path or prefix length")
            .help(format!("write `host = \"{host}\"`, and any path under `path`")));
    }
    HostPattern::parse(text).map_err(|cause| {
        Mistake::new(span, cause.0)
            .help("write it like `api.example.com`, `*.example.com` or `127.0.0.1:8080`")
    })
}

fn method(text: &str, span: Span) -> Result<Pattern, Mistake> {
    let upper = text.to_ascii_uppercase();
    let is_slip =
        !METHODS.contains(&upper.as_str()) && !upper.contains('*') && nearest(&upper, METHODS).is_some();
    if is_slip || upper.parse::<http::Method>().is_err() {
        return Err(Mistake::unknown(span, "method", text, METHODS));
    }
    Ok(Pattern::new(&upper))
}

fn path(text: &str, span: Span) -> Result<PathPattern, Mistake> {
    if !text.starts_with(['/', '*']) {
        return Err(Mistake::new(span, "this can never match: a path starts with `/`")
            .help(format!("write `/{text}`")));
    }
    if text.contains('?') {
        return Err(Mistake::new(span, "this can never match: a path does not include the query")
            .help("test the query in a condition, as in `when = 'query.page == \"1\"'`"));
    }
    Ok(PathPattern::new(text))
}

fn one_of(text: &str, span: Span, kind: &str, known: &[&str]) -> Result<Pattern, Mistake> {
    let pattern = Pattern::new(text);
    if known.iter().any(|name| pattern.matches(name)) {
        Ok(pattern)
    } else {
        Err(Mistake::unknown(span, kind, text, known.iter().copied()))
    }
}

const METHODS: [&str; 17] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "CONNECT",
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "REPORT",
];
