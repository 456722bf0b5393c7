//! `[agent.NAME]`: how an agent proves who it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Deserialize;
use veda_checkpoint::Digest;
use veda_handoff::PublicKey;
use veda_policies::Mistake;
use veda_policies::section::Text;

use super::{Inputs, Secret};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AgentSection {
    token_env: Option<Text>,
    token_file: Option<Text>,
    /// A PEM file, or the PEM itself.
    public_key: Option<Text>,
}

#[derive(Default)]
pub(crate) struct Agents {
    /// By the token's digest, so that the time a look-up takes says nothing about the token.
    by_token: HashMap<Digest, Arc<str>>,
    keys: HashMap<String, PublicKey>,
    /// Why some agent's token is not available to this process.
    pub(crate) token_faults: Vec<String>,
}

impl Agents {
    pub(super) fn load(
        sections: &BTreeMap<Text, AgentSection>,
        inputs: &mut Inputs,
    ) -> Result<Self, Mistake> {
        let mut agents = Self::default();
        for (name, section) in sections {
            if let Some(key) = &section.public_key {
                let pem = if key.get_ref().contains("-----BEGIN") {
                    key.get_ref().clone()
                } else {
                    inputs.read(key)?
                };
                let parsed =
                    PublicKey::from_pem(&pem).map_err(|error| Mistake::new(key.span(), error.to_string()))?;
                agents.keys.insert(name.get_ref().clone(), parsed);
            }
            match Secret::configure(&section.token_env, &section.token_file, inputs)?
                .map(|secret| secret.read())
            {
                Some(Ok(token)) => {
                    if let Some(other) =
                        agents.by_token.insert(Digest::of(token.as_bytes()), name.get_ref().as_str().into())
                    {
                        return Err(Mistake::new(
                            name.span(),
                            format!("this agent has the same token as `{other}`"),
                        ));
                    }
                }
                Some(Err(cause)) => agents.token_faults.push(format!("agent `{name}` has no token: {cause}")),
                None => {}
            }
        }
        Ok(agents)
    }

    pub(crate) fn uses_tokens(&self) -> bool {
        !self.by_token.is_empty() || !self.token_faults.is_empty()
    }

    pub(crate) fn with_token(&self, token: &[u8]) -> Option<&Arc<str>> {
        self.by_token.get(&Digest::of(token))
    }

    pub(crate) fn public_key(&self, agent: &str) -> Option<&PublicKey> {
        self.keys.get(agent)
    }
}
