//! Asks a server for its tools, and drafts rules for them. A server's annotations only shape the
//! draft: nothing is granted until a person accepts it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::HeaderMap;
use serde_json::{Value, json};

use super::Transport;
use crate::config::Config;
use crate::gateway::Gateway;
use crate::launch::Launch;
use crate::mcp::bridge::Remote;
use crate::mcp::child::ServerProcess;
use crate::mcp::lines::{Line, Link};

pub(crate) async fn list_tools(gateway: &Arc<Gateway>, transport: Transport) -> Result<Vec<Value>> {
    let listing = async {
        match transport {
            Transport::Command { words, variables } => {
                let mut launch =
                    Launch::new(words.into_iter().map(Into::into).collect(), Some(&gateway.config.load()));
                launch.variables = variables;
                let (process, link) = ServerProcess::link(&launch)?;
                let tools = converse(link).await;
                process.stop().await;
                tools
            }
            Transport::Url { url, headers, bearer_variable } => {
                let bearer = bearer_variable.and_then(|name| {
                    Some(("authorization".into(), format!("Bearer {}", std::env::var(name).ok()?)))
                });
                let headers: HeaderMap = headers
                    .into_iter()
                    .chain(bearer)
                    .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
                    .collect();
                let (link, closed) = Remote::new(&url, headers)?.link(gateway);
                let tools = converse(link).await;
                let _ = closed.await;
                tools
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), listing)
        .await
        .context("it did not list its tools within 60 seconds")?
}

async fn converse(mut link: Link) -> Result<Vec<Value>> {
    let client = json!({ "name": "veda", "version": env!("CARGO_PKG_VERSION") });
    let mut params = json!({});
    match request(
        &mut link,
        "initialize",
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client }),
    )
    .await?
    {
        Ok(_) => {
            link.outgoing
                .send(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }).to_string().into())
                .await?
        }
        Err(_) => {
            params = json!({ "_meta": { "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {} } })
        }
    }
    let mut tools = Vec::new();
    loop {
        let page = request(&mut link, "tools/list", params.clone()).await?.map_err(anyhow::Error::msg)?;
        tools.extend(page.get("tools").and_then(Value::as_array).into_iter().flatten().cloned());
        let Some((cursor, params)) =
            page.get("nextCursor").filter(|cursor| cursor.is_string()).zip(params.as_object_mut())
        else {
            return Ok(tools);
        };
        params.insert("cursor".into(), cursor.clone());
    }
}

/// The result, or the server's error.
async fn request(link: &mut Link, method: &str, params: Value) -> Result<Result<Value, String>> {
    let id = Value::from(uuid::Uuid::new_v4().to_string());
    link.outgoing
        .send(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }).to_string().into())
        .await?;
    while let Some(Line::Whole(line)) = link.incoming.recv().await {
        let reply: Value = serde_json::from_slice(&line).unwrap_or_default();
        if reply.get("id") == Some(&id) {
            return Ok(reply.get("result").cloned().ok_or_else(|| {
                reply.pointer("/error/message").and_then(Value::as_str).unwrap_or_default().to_owned()
            }));
        }
    }
    bail!("it ended without answering")
}

/// Rules for a server's tools, as TOML. Those that would accept a write with no undo are commented out.
pub(crate) fn draft(config: &Config, server: &str, tools: &[Value]) -> String {
    let named: Vec<_> = tools
        .iter()
        .filter_map(|tool| Some((tool.get("name")?.as_str().filter(|name| !name.contains('*'))?, tool)))
        .collect();
    let recipe = config.recipes.catalog.for_server(|tool| named.iter().any(|(name, _)| *name == tool));
    let (mut known, mut reads, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    for (name, tool) in &named {
        let is_safe = recipe
            .and_then(|recipe| recipe.recognise_tool(name, None))
            .is_some_and(|known| known.operation.effect != veda_verifiers::Effect::Irreversible);
        match tool.pointer("/annotations/readOnlyHint") {
            _ if is_safe => known.push(*name),
            Some(Value::Bool(true)) => reads.push(*name),
            _ => writes.push(*name),
        }
    }
    let quoted = |text: &str| Value::from(text).to_string().replace('\u{7f}', "\\u007f");
    let rule = |suffix: &str, tools: &[&str], grant: &str| {
        let tools: Vec<_> = tools.iter().map(|tool| quoted(tool)).collect();
        format!(
            "[[rule]]\nname = {}\nserver = {}\ntool = [{}]\naction = \"allow\"\n{grant}",
            quoted(&format!("{server}-{suffix}")),
            quoted(server),
            tools.join(", ")
        )
    };
    let drafts = [
        (
            known.is_empty(),
            format!(
                "# veda knows these tools: they read, or are checkpointed.\n{}",
                rule("tools", &known, "")
            ),
        ),
        (
            reads.is_empty(),
            format!(
                "# The server says that these only read. Keep those of which you believe it.\n{}",
                rule("reads", &reads, "treat_as = \"read\"\n")
            ),
        ),
        (
            writes.is_empty(),
            format!(
                "# These may change things, with no undo. Uncomment what you accept.\n{}",
                rule("writes", &writes, "irreversible = true\n")
                    .lines()
                    .map(|line| format!("# {line}\n"))
                    .collect::<String>()
            ),
        ),
    ];
    drafts
        .into_iter()
        .filter(|(is_empty, _)| !is_empty)
        .map(|(_, draft)| draft)
        .collect::<Vec<_>>()
        .join("\n")
}
