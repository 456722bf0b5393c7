//! Puts an artifact back into an earlier state.

use serde_json::{Map, Value, json};

use crate::{Artifact, Evidence, Expectation, Provider, Reader, Request, Trouble};

/// The one request that takes an artifact from its present state to an earlier one.
pub struct Reversal {
    pub request: Request,
    /// The provider itself refuses it if the artifact changes in the meantime.
    pub is_conditional: bool,
}

impl<P: Provider> Reader<'_, P> {
    /// Whether `now` is as good as `earlier`. A closed issue is as near to no issue as can be had.
    pub fn is_back(&self, now: Option<&Artifact>, earlier: Option<&Artifact>) -> bool {
        let is_removed = |now: &Artifact| {
            !self.resource.removed.is_empty() && Expectation::all_hold(&self.resource.removed, &now.state)
        };
        self.is_alike(now, earlier) || (earlier.is_none() && now.is_some_and(is_removed))
    }

    pub fn reversal(
        &self,
        id: &str,
        now: Option<&Artifact>,
        earlier: Option<&Artifact>,
    ) -> Result<Reversal, Trouble> {
        let (templates, key) = match (now, earlier) {
            (_, None) => (&self.resource.remove, "remove"),
            (None, Some(_)) => (&self.resource.recreate, "recreate"),
            (Some(_), Some(_)) => (&self.resource.restore, "restore"),
        };
        let [present, past] = [now, earlier]
            .map(|artifact| artifact.map(|artifact| self.resource.substance(artifact)).unwrap_or_default());
        let facts = self.facts([
            ("id", id.into()),
            ("now", json!(now.map(|now| &now.state))),
            ("now_headers", json!(now.map(|now| &now.headers))),
            ("before", json!(earlier.map(|earlier| &earlier.state))),
            ("patch", merge_patch(&present, &past, self.resource.merges, self.resource.clears_with.as_ref())),
            ("fields", past),
        ]);
        let fitting = templates.iter().find_map(|template| Some((template, template.fill(&facts, earlier)?)));
        let (template, request) =
            fitting.ok_or_else(|| Trouble::lasting(format!("the recipe has no `{key}` for this")))?;
        let has_precondition = matches!(&request, Request::Http { headers, .. } if headers.iter().any(|(name, _)| name.starts_with("if-")));
        Ok(Reversal { is_conditional: has_precondition || template.quotes_the_present(), request })
    }

    pub async fn revert(&self, reversal: Reversal) -> Result<(), Trouble> {
        let reply = self.send(reversal.request).await?;
        match reply.status {
            409 | 412 => Err(Trouble::lasting("it was changed by someone else just now")),
            _ if !reply.is_success() => Err(reply.trouble(self.provider.now())),
            _ if crate::codec::json(&reply.body)
                .is_some_and(|answer| Expectation::any_holds(&self.recipe.failure, &answer)) =>
            {
                Err(Trouble::lasting("the provider reported an error inside its answer"))
            }
            _ => Ok(()),
        }
    }

    /// What shows that an undo worked, given the states on either side of it and the one that it aimed for.
    pub fn reversal_evidence(&self, [was, now, earlier]: [Option<&Artifact>; 3]) -> Evidence {
        let (expect, after) = match (earlier, now) {
            (None, Some(now)) if !self.resource.removed.is_empty() => {
                (self.resource.removed.clone(), now.state.clone())
            }
            (None, _) => (
                vec![Expectation::absent(String::new())],
                now.map(|now| self.resource.substance(now)).unwrap_or_default(),
            ),
            (Some(earlier), _) => (
                vec![Expectation::equals(String::new(), self.resource.substance(earlier))],
                now.map(|now| self.resource.substance(now)).unwrap_or_default(),
            ),
        };
        Evidence::Witnessed { expect, after, changed: !self.is_alike(was, now), may_lag: false }
    }
}

/// The members that turn `from` into `to`. Where the provider `merges` nested objects, so does this.
fn merge_patch(from: &Value, to: &Value, merges: bool, cleared: Option<&Value>) -> Value {
    let none = Map::new();
    let [from, to] = [from, to].map(|value| value.as_object().unwrap_or(&none));
    let differing = from.keys().chain(to.keys()).filter(|key| from.get(*key) != to.get(*key));
    let patched = differing.map(|key| match (from.get(key), to.get(key)) {
        (Some(old @ Value::Object(_)), new @ (None | Some(Value::Object(_)))) if merges => {
            (key.clone(), merge_patch(old, new.unwrap_or(&Value::Null), true, cleared))
        }
        (_, new) => (key.clone(), new.or(cleared).cloned().unwrap_or_default()),
    });
    patched.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_unsets_what_was_added() {
        let (now, earlier) =
            (json!({"a": 1, "b": 2, "m": {"k": 1, "added": 2}}), json!({"a": 1, "c": 3, "m": {"k": 1}}));
        assert_eq!(merge_patch(&now, &earlier, true, None), json!({"b": null, "c": 3, "m": {"added": null}}));
        assert_eq!(
            merge_patch(&now, &earlier, false, Some(&json!(""))),
            json!({"b": "", "c": 3, "m": {"k": 1}})
        );
    }
}
