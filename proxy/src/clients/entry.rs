//! One server in a client's configuration, and the same server wrapped. Wrapping loses nothing, so
//! unwrapping needs no other record.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry(pub(super) Map<String, Value>);

/// How a client should start veda.
pub(crate) struct Wrapping {
    pub(crate) program: String,
    /// `--home` and `--config`, where they are not the defaults: clients strip the variables.
    pub(crate) options: Vec<String>,
}

pub(crate) enum Transport {
    Command { words: Vec<String>, variables: Vec<(String, String)> },
    Url { url: String, headers: Vec<(String, String)>, bearer_variable: Option<String> },
}

impl Entry {
    pub(crate) fn transport(&self) -> Option<Transport> {
        if let Some(command) = self.text("command") {
            return Some(Transport::Command {
                words: [vec![command], self.arguments()?].concat(),
                variables: self.pairs("env"),
            });
        }
        let url = self
            .text("url")
            .filter(|_| !self.0.contains_key("env_http_headers") && !self.0.contains_key("args"))?;
        Some(Transport::Url {
            url,
            headers: [self.pairs("headers"), self.pairs("http_headers")].concat(),
            bearer_variable: self.text("bearer_token_env_var"),
        })
    }

    pub(crate) fn is_wrapped(&self) -> bool {
        let is_veda =
            |command: String| command.rsplit('/').next().is_some_and(|program| program.starts_with("veda"));
        self.text("command").is_some_and(is_veda)
            && self.arguments().is_some_and(|arguments| arguments.first().is_some_and(|first| first == "mcp"))
    }

    pub(crate) fn wrapped(&self, name: &str, wrapping: &Wrapping) -> Option<Self> {
        let mut members = self.0.clone();
        let mut arguments = vec!["mcp".to_owned()];
        arguments.extend(if name.starts_with('-') {
            vec![format!("--name={name}")]
        } else {
            vec!["--name".into(), name.to_owned()]
        });
        arguments.extend_from_slice(&wrapping.options);
        match self.transport()? {
            Transport::Command { words, .. } => arguments.extend(["--".into()].into_iter().chain(words)),
            Transport::Url { url, headers, bearer_variable } => {
                let replaced: Map<_, _> =
                    REMOTE_KEYS.into_iter().filter_map(|key| members.remove_entry(key)).collect();
                members.extend(replaced.contains_key("type").then(|| ("type".into(), "stdio".into())));
                // Escaped, or the client would expand `${…}` in it, and perhaps break the JSON.
                let mut variables = Map::from_iter([(
                    ORIGINAL.into(),
                    Value::Object(replaced).to_string().replace('$', "\\u0024").into(),
                )]);
                arguments.extend(["--url".into(), url]);
                // Through variables, because arguments are visible to every user of the machine.
                for (number, (header, value)) in (1..).zip(headers) {
                    arguments.extend(["--header-env".into(), format!("{header}=VEDA_HEADER_{number}")]);
                    variables.insert(format!("VEDA_HEADER_{number}"), value.into());
                }
                if let Some(variable) = bearer_variable {
                    members.insert("env_vars".into(), json!([variable]));
                    arguments.extend(["--bearer-env".into(), variable]);
                }
                members.insert("env".into(), variables.into());
            }
        }
        members.extend([
            ("command".into(), wrapping.program.as_str().into()),
            ("args".into(), arguments.into()),
        ]);
        Some(Self(members))
    }

    pub(crate) fn unwrapped(&self) -> Option<Self> {
        let (mut members, arguments) = (self.0.clone(), self.arguments().filter(|_| self.is_wrapped())?);
        members.remove("args");
        if let Some(replaced) = self.0.get("env").and_then(|variables| variables.get(ORIGINAL)?.as_str()) {
            members.retain(|key, _| !["command", "type", "env", "env_vars"].contains(&key.as_str()));
            members.extend(serde_json::from_str::<Map<_, _>>(replaced).ok()?);
            return Some(Self(members));
        }
        let mut words = arguments.into_iter().skip_while(|argument| argument != "--").skip(1);
        members.insert("command".into(), words.next()?.into());
        members.extend(
            Some(words.collect::<Vec<_>>())
                .filter(|rest| !rest.is_empty())
                .map(|rest| ("args".into(), rest.into())),
        );
        Some(Self(members))
    }

    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key)?.as_str().map(str::to_owned)
    }

    fn arguments(&self) -> Option<Vec<String>> {
        self.0
            .get("args")
            .map_or(Some(Vec::new()), |arguments| serde_json::from_value(arguments.clone()).ok())
    }

    fn pairs(&self, key: &str) -> Vec<(String, String)> {
        let members = self.0.get(key).and_then(Value::as_object).into_iter().flatten();
        members
            .map(|(name, value)| {
                (name.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            })
            .collect()
    }
}

/// The members that make way when a remote server becomes a command.
const REMOTE_KEYS: [&str; 7] =
    ["type", "url", "headers", "http_headers", "bearer_token_env_var", "env", "env_vars"];
const ORIGINAL: &str = "VEDA_ORIGINAL_ENTRY";
