//! Secrets on their way to someone whom they do not belong to.

use std::sync::{Arc, LazyLock};

use aho_corasick::AhoCorasick;
use regex::bytes::Regex;

use super::Recipient;
use crate::{HostPattern, Pattern};

/// One that the configuration names.
pub struct KnownSecret {
    /// As a refusal names it.
    pub name: Arc<str>,
    pub value: String,
    /// Where it belongs.
    pub hosts: Vec<HostPattern>,
}

#[derive(Default)]
pub struct Secrets {
    known: Vec<KnownSecret>,
    finder: Option<AhoCorasick>,
}

impl Secrets {
    /// A short value is left out: ordinary text would hold it by chance.
    pub fn new(all: impl IntoIterator<Item = KnownSecret>) -> Self {
        let mut known = Vec::<KnownSecret>::new();
        for secret in all.into_iter().filter(|secret| secret.value.len() >= SHORTEST_SECRET) {
            match known.iter_mut().find(|other| other.value == secret.value) {
                Some(other) => other.hosts.extend(secret.hosts),
                None => known.push(secret),
            }
        }
        let values = known.iter().map(|secret| &secret.value);
        Self { finder: AhoCorasick::new(values).ok().filter(|_| !known.is_empty()), known }
    }

    pub(super) fn stray_configured(
        &self,
        text: &[u8],
        to: Recipient<'_>,
        holds_any: &mut bool,
    ) -> Option<Arc<str>> {
        let found = self.finder.as_ref()?.find_overlapping_iter(text).inspect(|_| *holds_any = true);
        let mut found = found.filter_map(|found| self.known.get(found.pattern().as_usize()));
        let is_home = |secret: &KnownSecret| {
            to.endpoint.is_some_and(|endpoint| secret.hosts.iter().any(|host| host.matches(endpoint)))
        };
        found.find(|secret| !is_home(secret)).map(|secret| Arc::clone(&secret.name))
    }
}

pub(super) fn stray_shape(text: &[u8], to: Recipient<'_>) -> Option<&'static str> {
    let (starts, patterns) = FINDER.as_ref()?;
    starts.find_iter(text).find_map(|start| {
        let (shape, pattern) = patterns.get(start.pattern().as_usize())?;
        let rest = text.get(start.start()..)?;
        let token = pattern.find(rest.get(..LONGEST_TOKEN).unwrap_or(rest))?.as_bytes();
        let follows_a_word = text.get(..start.start())?.last().is_some_and(u8::is_ascii_alphanumeric);
        let is_placeholder = PLACEHOLDERS.iter().any(|mark| memchr::memmem::find(token, mark).is_some());
        // An access key's id is in every signed URL.
        let is_scope = [&b"/2"[..], b"%2", b"&Expires", b"&Signature"].iter().any(|scope| {
            shape.provider == "s3" && rest.get(token.len()..).is_some_and(|after| after.starts_with(scope))
        });
        // A short start may be the end of a word, or lie by chance in a lock file's hashes.
        let is_chance = follows_a_word && start.len() < 8 && !token.contains(&b'_');
        (!is_chance && !is_placeholder && !is_scope && !shape.belongs(to)).then_some(shape.name)
    })
}

struct Shape {
    name: &'static str,
    starts: &'static [&'static str],
    rest: &'static str,
    /// The recipe whose hosts it belongs at, and more hosts.
    provider: &'static str,
    hosts: &'static [&'static str],
}

impl Shape {
    fn belongs(&self, to: Recipient<'_>) -> bool {
        let is_at = |host: &&str| {
            let domain = |endpoint: &crate::Endpoint| Pattern::new(host).matches(endpoint.host.as_str());
            to.endpoint.is_some_and(domain)
        };
        // Source code is full of test keys, and nothing tells them from real ones.
        (self.provider == "pem" && to.is_model)
            || (to.providers)(self.provider)
            || self.hosts.iter().any(is_at)
    }
}

type Finder = (AhoCorasick, Vec<(&'static Shape, Lazy)>);

/// A pattern that is compiled when its start is first seen, which in most processes is never.
struct Lazy(String, std::sync::OnceLock<Option<Regex>>);

impl Lazy {
    fn find<'a>(&self, text: &'a [u8]) -> Option<regex::bytes::Match<'a>> {
        self.1.get_or_init(|| Regex::new(&self.0).ok()).as_ref()?.find(text)
    }
}

static FINDER: LazyLock<Option<Finder>> = LazyLock::new(|| {
    let each = || SHAPES.iter().flat_map(|shape| shape.starts.iter().map(move |start| (shape, start)));
    let patterns = each().map(|(shape, start)| {
        (shape, Lazy(format!("(?-u)^{}{}", regex::escape(start), shape.rest), Default::default()))
    });
    let mut builder = AhoCorasick::builder();
    let starts =
        builder.match_kind(aho_corasick::MatchKind::LeftmostFirst).build(each().map(|(_, start)| start));
    Some((starts.ok()?, patterns.collect()))
});

const fn shape(
    name: &'static str,
    starts: &'static [&'static str],
    rest: &'static str,
    provider: &'static str,
    hosts: &'static [&'static str],
) -> Shape {
    Shape { name, starts, rest, provider, hosts }
}

const GITHUB: &[&str] =
    &["github.com", "*.github.com", "*.githubusercontent.com", "ghcr.io", "*.githubcopilot.com"];
static SHAPES: [Shape; 13] = [
    shape("a GitHub token", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], "[[:alnum:]]{36}", "github", GITHUB),
    shape("a GitHub token", &["github_pat_"], r"\w{60}", "github", GITHUB),
    shape("a GitLab token", &["glpat-"], r"[\w-]{20}", "gitlab", &["gitlab.com", "*.gitlab.com"]),
    shape("a Stripe key", &["sk_live_", "rk_live_"], "[[:alnum:]]{24}", "stripe", &["*.stripe.com"]),
    shape(
        "an Anthropic key",
        &["sk-ant-"],
        r"[a-z]{3,5}\d\d-[\w-]{40}",
        "anthropic",
        &["*.anthropic.com", "claude.ai"],
    ),
    shape(
        "an OpenAI key",
        &["sk-proj-", "sk-svcacct-", "sk-admin-"],
        r"[\w-]{40}",
        "openai",
        &["*.openai.com"],
    ),
    shape(
        "a Slack token",
        &["xoxb-", "xoxp-"],
        r"\d{8,}-[[:alnum:]-]{20}",
        "slack",
        &["slack.com", "*.slack.com"],
    ),
    shape("an AWS key", &["AKIA", "ASIA"], r"[A-Z0-9]{16}\b", "s3", &["*.amazonaws.com", "*.aws"]),
    shape("a Google key", &["AIza"], r"[\w-]{35}\b", "gemini", &["*.googleapis.com", "*.google.com"]),
    shape("an npm token", &["npm_"], "[[:alnum:]]{36}", "npm", &["*.npmjs.org", "registry.yarnpkg.com"]),
    shape("a PyPI token", &["pypi-AgE"], r"[\w-]{50}", "pypi", &["pypi.org", "*.pypi.org"]),
    shape(
        "a Hugging Face token",
        &["hf_"],
        r"[[:alpha:]]{34}\b",
        "huggingface",
        &["huggingface.co", "*.huggingface.co", "*.hf.co"],
    ),
    shape("a private key", &["-----BEGIN "], r"[A-Z ]*PRIVATE KEY-----\s+[[:alnum:]+/]{40}", "pem", &[]),
];

const PLACEHOLDERS: [&[u8]; 3] = [b"EXAMPL", b"xxxxxxxx", b"XXXXXXXX"];
const SHORTEST_SECRET: usize = 10;
const LONGEST_TOKEN: usize = 256;
