//! The narrowest rule that would have allowed a refused call.

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};

use super::CallRecord;
use crate::records::operation;

/// As a `[[rule]]` section.
pub(crate) fn rule_for(call: &CallRecord) -> Result<String> {
    let is_exact = !call.target.contains(['*', '…']) && !call.target.contains(crate::redact::MARK);
    ensure!(
        is_exact && call.operation != operation::SHELL,
        "no rule can be made from this call; write one by hand"
    );
    let mut keys = vec![("agent", call.agent.clone()), ("action", "allow".into())];
    let mut words = call.target.splitn(3, ' ');
    match (words.next(), words.next().filter(|url| url.contains("://")), words.next()) {
        (Some(method), Some(url), tool) => {
            let url: http::Uri = url.parse()?;
            let (_, endpoint) = crate::upstream::origin_of(&url)?;
            keys.extend([
                ("host", endpoint.to_string()),
                ("method", method.into()),
                ("path", url.path().into()),
            ]);
            keys.extend(tool.map(|tool| ("tool", tool.into())));
        }
        _ => {
            let (server, tool) = call.target.split_once('/').context("no rule can be made from this call")?;
            keys.extend([("server", server.into()), ("tool", tool.into())]);
        }
    }
    let mut rule: Table = keys.into_iter().map(|(key, text)| (key.to_owned(), Value::String(text))).collect();
    rule.insert("operation".into(), call.operation.as_str().into());
    let has_no_undo = call.effect == "irreversible" || call.code.as_deref() == Some("CHECKPOINT_UNAVAILABLE");
    rule.extend(has_no_undo.then(|| ("irreversible".to_owned(), true.into())));
    Ok(format!("[[rule]]\n{rule}"))
}
