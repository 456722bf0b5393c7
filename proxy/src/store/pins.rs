//! Tool definitions, pinned when they are first seen.

use std::collections::HashMap;

use super::{Access, Result, Store};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ToolChange {
    pub(crate) server: String,
    pub(crate) tool: String,
    pub(crate) pinned: String,
    pub(crate) offered: String,
}

impl ToolChange {
    pub(crate) fn name(&self) -> String {
        format!("{}/{}", self.server, self.tool)
    }

    /// Names this very change, so that approving a call cannot accept a later one unseen.
    pub(crate) fn id(&self) -> String {
        veda_verifiers::sha256(format!("{}\n{}", self.name(), self.offered).as_bytes())
    }
}

impl Store {
    /// Pins each tool that is new. Returns the pinned definition of each that differs from its pin.
    pub(crate) fn pin_tools(
        &self,
        server: &str,
        offered: &[(String, String)],
    ) -> Result<HashMap<String, String>> {
        self.transact(Access::Durable(server), |sql| {
            let mut changed = HashMap::new();
            for (tool, definition) in offered {
                let found: Vec<(String, Option<String>)> = sql.rows(
                    "SELECT pinned, offered FROM tool_pins WHERE server = ?1 AND tool = ?2",
                    [server, tool],
                )?;
                let Some((pinned, noted)) = found.into_iter().next() else {
                    sql.execute(
                        "INSERT INTO tool_pins (server, tool, pinned) VALUES (?1, ?2, ?3)",
                        [server, tool, definition],
                    )?;
                    continue;
                };
                let differing = Some(definition).filter(|definition| **definition != pinned);
                // A second definition in the same list must not clear the mark that the first one set.
                if noted.as_ref() != differing && !changed.contains_key(tool) {
                    sql.execute(
                        "UPDATE tool_pins SET offered = ?3 WHERE server = ?1 AND tool = ?2",
                        (server, tool, differing),
                    )?;
                    sql.change_view()?;
                }
                if differing.is_some() {
                    changed.insert(tool.clone(), pinned);
                }
            }
            Ok(changed)
        })
    }

    pub(crate) fn tool_changes(&self) -> Result<Vec<ToolChange>> {
        let rows = self.transact(Access::Read, |sql| sql.rows("SELECT server, tool, pinned, offered FROM tool_pins WHERE offered IS NOT NULL ORDER BY server, tool", ()))?;
        Ok(rows
            .into_iter()
            .map(|(server, tool, pinned, offered)| ToolChange { server, tool, pinned, offered })
            .collect())
    }

    /// Pins the offered definition, if it is still the one that was reviewed.
    pub(crate) fn accept_tool(&self, change: &ToolChange) -> Result<bool> {
        self.transact(Access::Durable(&change.server), |sql| {
            let accepted = sql.execute(
                "UPDATE tool_pins SET pinned = offered, offered = NULL WHERE server = ?1 AND tool = ?2 AND offered = ?3",
                [&change.server, &change.tool, &change.offered],
            )?;
            sql.change_view().map(|()| accepted == 1)
        })
    }
}
