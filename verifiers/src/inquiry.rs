//! What must be remembered about one write in order to read it back, in this process or a later one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::catalog::query_facts;
use crate::codec::{self, calendar, mail, multipart};
use crate::resource::Codec;
use crate::{Action, Expectation, Recipe, Recognised, Reply, Stamped, sha256, template};

/// Stored with the call's job. It holds no credential, and of the arguments only the short ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inquiry {
    pub recipe: String,
    pub resource: String,
    pub action: Action,
    /// The artifact's id, once it is known.
    pub id: Option<String>,
    id_template: String,
    pub marker: Option<String>,
    /// What templates can point into.
    pub(crate) facts: Map<String, Value>,
    pub expect: Vec<Expectation>,
    /// Milliseconds since 1970, on this machine. For a retry under one idempotency key, of the first attempt.
    pub sent_at: i64,
    pub answered_at: Option<i64>,
    /// How far the provider's clock is ahead, by its answer.
    pub(crate) skew: Option<i64>,
    pub(crate) is_time_callers: bool,
    pub is_reported_failed: bool,
    pub is_read_once: bool,
    /// A credential in the body, which is never stored.
    #[serde(skip)]
    token: Option<String>,
}

/// A call as the agent made it.
pub struct Sent<'a> {
    /// By lower-case name. Empty for a tool call.
    pub headers: BTreeMap<String, String>,
    pub query: &'a str,
    /// The body without any compression, or a tool's arguments. Absent if it was too large to hold.
    pub body: Option<&'a [u8]>,
}

impl Sent<'_> {
    pub(crate) fn content_type(&self) -> &str {
        self.headers.get("content-type").map_or("", String::as_str)
    }

    pub(crate) fn is_form(&self) -> bool {
        let is_json = self.body.is_some_and(|body| body.trim_ascii_start().starts_with(b"{"));
        self.content_type().to_ascii_lowercase().starts_with(codec::FORM) && !is_json
    }

    /// `/args`, and for a body that is content, `/content` and what can be parsed from it.
    fn facts(&self, codec: Codec) -> Map<String, Value> {
        let mut facts = Map::from_iter([("query".to_owned(), query_facts(self.query).into())]);
        let Some(body) = self.body else { return facts };
        let unchunked = self.headers.get("x-amz-decoded-content-length").and_then(|_| codec::unchunk(body));
        let parts = multipart::parts(self.content_type(), body)
            .and_then(|[metadata, content]| body.get(metadata).zip(body.get(content)));
        let (document, content) = parts.unwrap_or((body, unchunked.as_deref().unwrap_or(body)));
        let args = match codec {
            Codec::Bytes => None,
            Codec::Calendar => calendar::parse(content),
            _ if self.is_form() => Some(codec::form(document)),
            _ => codec::json(document),
        };
        let encoded =
            args.as_ref().and_then(|args| args.get("raw").or(args.pointer("/message/raw"))?.as_str());
        let message = encoded
            .and_then(mail::decode)
            .or_else(|| self.content_type().starts_with("message/rfc822").then(|| body.to_vec()));
        facts.extend(message.and_then(|message| mail::parse(&message)).map(|mail| ("mail".to_owned(), mail)));
        facts.extend([
            ("args".to_owned(), args.into()),
            ("content".to_owned(), json!({ "sha256": sha256(content), "size": content.len() })),
        ]);
        facts
    }
}

impl Inquiry {
    /// Also stamps the call, if it is given a `marker` and has a place for one.
    pub fn open(
        recognised: &Recognised,
        sent: &Sent<'_>,
        marker: Option<String>,
        now: i64,
    ) -> Option<(Self, Option<Stamped>)> {
        let (operation, (action, resource)) = (&recognised.operation, recognised.resource()?);
        let mut facts = sent.facts(resource.codec);
        facts.extend(
            [
                ("params", recognised.params.clone().into()),
                ("provider", provider_facts(&recognised.recipe)),
                ("marker", marker.clone().into()),
            ]
            .map(|(key, value)| (key.to_owned(), value)),
        );
        let facts = Value::Object(facts);
        let stamped = operation.stamp.iter().find_map(|stamp| stamp.apply(sent, &facts));

        let mut expect = Expectation::resolve_all(&operation.expect, &facts);
        let args = facts.get("args").and_then(Value::as_object);
        let slot = resource
            .marker
            .as_deref()
            .and_then(|pointer| template::text(pointer, &facts))
            .filter(|_| stamped.is_some())
            .unwrap_or_default();
        let echoed = args.into_iter().flatten().filter(|(key, _)| {
            operation.echo.iter().any(|name| name == "*" || name == *key) && !operation.context.contains(key)
        });
        expect.extend(
            echoed
                .flat_map(|(key, value)| {
                    Expectation::echoes(
                        if resource.codec == Codec::Calendar { "/entry" } else { "" },
                        key,
                        value,
                        sent.is_form(),
                    )
                })
                .filter(|echo| echo.path != slot),
        );
        if action == Action::Delete && expect.is_empty() {
            expect.push(Expectation::absent(String::new()));
        } else if args.is_none()
            && !operation.echo.is_empty()
            && sent.body.is_none_or(|body| !body.is_empty())
        {
            expect.push(Expectation::unknown());
        }
        let default_id = if action == Action::Create {
            format!("{{/response{}}}", resource.id)
        } else {
            "{/params/id}".into()
        };
        let id_template = operation.id.clone().unwrap_or(default_id);
        let inquiry = Self {
            recipe: recognised.recipe.name.clone(),
            resource: operation.action()?.1.to_owned(),
            action,
            id: template::text(&id_template, &facts).filter(|_| action != Action::Create),
            id_template,
            marker: marker.filter(|_| stamped.is_some()),
            is_time_callers: resource
                .created_by_caller
                .as_ref()
                .is_some_and(|pointer| facts.pointer(pointer).is_some()),
            facts: facts
                .as_object()?
                .iter()
                .filter(|(key, _)| *key != "mail")
                .map(|(key, value)| (key.clone(), short_members(value)))
                .collect(),
            token: args
                .and_then(|args| Some(args.get("token")?.as_str()?.to_owned()))
                .filter(|_| operation.context.iter().any(|name| name == "token")),
            expect,
            sent_at: now,
            answered_at: None,
            skew: None,
            is_reported_failed: false,
            is_read_once: resource.read_once,
        };
        Some((inquiry, stamped))
    }

    /// For an artifact that an agent says it made without the proxy, between two times.
    pub fn claimed(
        recognised: &Recognised,
        args: Value,
        marker: String,
        (sent_at, ended_at): (i64, i64),
    ) -> Option<Self> {
        let facts = [
            ("params", recognised.params.clone().into()),
            ("args", args),
            ("provider", provider_facts(&recognised.recipe)),
            ("marker", marker.as_str().into()),
        ];
        Some(Self {
            recipe: recognised.recipe.name.clone(),
            resource: recognised.operation.action()?.1.to_owned(),
            action: recognised.operation.action()?.0,
            id: None,
            id_template: String::new(),
            marker: Some(marker),
            facts: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            expect: Vec::new(),
            token: None,
            sent_at,
            answered_at: Some(ended_at),
            skew: None,
            is_time_callers: false,
            is_read_once: false,
            is_reported_failed: false,
        })
    }

    /// An inquiry is stored, and a query or an answer may hold a credential.
    pub fn mask(&mut self, mask: &dyn Fn(&str, &mut Value)) {
        let exposed =
            self.facts.iter_mut().filter(|(name, _)| ["query", "response"].contains(&name.as_str()));
        exposed.for_each(|(_, fact)| mask("", fact));
    }

    pub fn take_token(&mut self) -> Option<String> {
        self.token.take()
    }

    /// Takes in the provider's answer to the call itself.
    pub fn note_answer(&mut self, recipe: &Recipe, reply: &Reply, now: i64) {
        self.skew = reply.skew(now);
        if !reply.is_success() {
            return;
        }
        let document = codec::json(&reply.body)
            .unwrap_or_else(|| json!({ "text": String::from_utf8_lossy(&reply.body) }));
        self.is_reported_failed = Expectation::any_holds(&recipe.failure, &document);
        self.answered_at = Some(now);
        self.facts.insert("response".into(), document);
        self.facts.insert("response_headers".into(), json!(reply.headers));
        if self.action == Action::Create && !self.is_reported_failed {
            self.id = template::text(&self.id_template, &self.facts.clone().into());
        }
        self.facts.remove("response_headers");
        self.facts.entry("response").and_modify(|response| *response = short_members(response));
    }
}

fn provider_facts(recipe: &Recipe) -> Value {
    recipe.settings.clone().into_iter().chain([("base".to_owned(), recipe.base.as_str().into())]).collect()
}

/// What a later request might name: ids and the like, but not content and not credentials.
fn short_members(value: &Value) -> Value {
    let Value::Object(members) = value else {
        return template::scalar_text(value).filter(|text| text.len() <= 1024).into();
    };
    let is_kept = |(key, member): &(&String, &Value)| {
        let is_secret = ["token", "secret", "password", "signature", "credential"]
            .iter()
            .any(|word| key.to_lowercase().contains(word))
            && *key != "marker";
        !is_secret && template::scalar_text(member).is_some_and(|text| text.len() <= 1024)
    };
    members.iter().filter(is_kept).take(64).map(|(key, member)| (key.clone(), member.clone())).collect()
}
