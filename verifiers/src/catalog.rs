//! Every recipe in force, and which operation a call is.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::{Expectation, Operation, Recipe};

pub struct Catalog {
    /// The operator's own come first, and so take precedence.
    pub recipes: Vec<Arc<Recipe>>,
}

/// A request, as recipes see it.
#[derive(Clone, Copy)]
pub struct HttpRequest<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: &'a str,
    /// Absent until the body has been read.
    pub args: Option<&'a Value>,
}

#[derive(Clone)]
pub struct Recognised {
    pub recipe: Arc<Recipe>,
    pub operation: Arc<Operation>,
    /// The text in each of the route's holes.
    pub params: Map<String, Value>,
}

impl Catalog {
    pub fn built_in() -> Result<Self, toml::de::Error> {
        Ok(Self {
            recipes: BUILT_IN
                .iter()
                .map(|source| Recipe::parse(source).map(Arc::new))
                .collect::<Result<_, _>>()?,
        })
    }

    pub fn operation_names(&self) -> impl Iterator<Item = &str> {
        self.recipes.iter().flat_map(|recipe| &recipe.operations).map(|operation| &*operation.name)
    }

    /// The recipe for an MCP server that `offers` its tools.
    pub fn for_server(&self, offers: impl Fn(&str) -> bool) -> Option<&Arc<Recipe>> {
        self.recipes
            .iter()
            .find(|recipe| !recipe.tools.is_empty() && recipe.tools.iter().all(|tool| offers(tool)))
    }
}

impl Recipe {
    pub fn recognise_tool(self: &Arc<Self>, tool: &str, args: Option<&Value>) -> Option<Recognised> {
        self.operations_of(tool).find(|recognised| recognised.operation.applies("", args))
    }

    /// Everything that a call to `tool` could be.
    pub fn operations_of(self: &Arc<Self>, tool: &str) -> impl Iterator<Item = Recognised> {
        let named =
            self.operations.iter().filter(move |operation| operation.tool.iter().any(|known| known == tool));
        named.map(|operation| Recognised {
            recipe: Arc::clone(self),
            operation: Arc::clone(operation),
            params: Map::new(),
        })
    }

    pub fn recognise_http(self: &Arc<Self>, request: HttpRequest<'_>) -> Option<Recognised> {
        let (operation, captured) =
            self.routes(request).find(|(operation, _)| operation.applies(request.query, request.args))?;
        let params = captured.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect();
        Some(Recognised { recipe: Arc::clone(self), operation: Arc::clone(operation), params })
    }

    /// Whether the body decides what the request is.
    pub fn needs_args(&self, request: HttpRequest<'_>) -> bool {
        self.routes(request)
            .any(|(operation, _)| operation.when.iter().any(|condition| condition.path.starts_with("/args")))
    }

    fn routes<'a>(
        &'a self,
        request: HttpRequest<'a>,
    ) -> impl Iterator<Item = (&'a Arc<Operation>, Vec<(&'a str, &'a str)>)> {
        let by_method = self.operations.iter().filter(move |operation| {
            operation.method.iter().any(|method| method.eq_ignore_ascii_case(request.method))
        });
        by_method.filter_map(move |operation| {
            Some((operation, operation.path.iter().find_map(|route| route.capture(request.path))?))
        })
    }
}

impl Operation {
    fn applies(&self, query: &str, args: Option<&Value>) -> bool {
        self.when.is_empty()
            || Expectation::all_hold(&self.when, &json!({ "args": args, "query": query_facts(query) }))
    }
}

/// A name that occurs twice has no one value, so it becomes a list that equals neither.
pub(crate) fn query_facts(query: &str) -> Map<String, Value> {
    let mut facts = Map::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        facts.entry(name).and_modify(|first| *first = json!([])).or_insert(value.into());
    }
    facts
}

macro_rules! built_in {
    ($($name:literal),* $(,)?) => { &[$(include_str!(concat!("../recipes/", $name, ".toml"))),*] };
}

const BUILT_IN: &[&str] =
    built_in!["anthropic", "filesystem", "gemini", "git", "memory", "oauth", "openai", "packages"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recipe_file_is_built_in_and_sound() {
        let catalog = Catalog::built_in().unwrap();
        assert_eq!(catalog.recipes.len(), std::fs::read_dir("recipes").unwrap().count());
        assert!(catalog.recipes.iter().all(|recipe| recipe.flaw().is_none()));
    }
}
