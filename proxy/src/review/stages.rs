//! How far a call came through the pipeline, as its records show.

use serde::Serialize;

use super::CallDetail;
use crate::records::event;

#[derive(Serialize)]
pub(crate) struct Stage {
    name: &'static str,
    /// `passed`, `stopped` or `skipped`.
    result: &'static str,
    detail: Option<String>,
}

impl CallDetail {
    pub(crate) fn stages(&self) -> Vec<Stage> {
        let record = &self.record;
        let has = |event: &str| {
            self.spans.iter().any(|span| span.get("event_type").is_some_and(|found| found == event))
        };
        let stopped_at = match record.code.as_deref().filter(|_| record.decision != "would_refuse") {
            None => None,
            Some(_) if record.was_sent() => Some("forward"),
            Some("AGENT_UNKNOWN" | "ORIGIN_DENIED") => Some("identify"),
            Some("REQUEST_AMBIGUOUS" | "REQUEST_INVALID" | "BODY_TOO_LARGE") => Some("normalise"),
            Some(code) if code.parse::<veda_handoff::Code>().is_ok() => Some("validate"),
            Some(
                "RATE_LIMITED" | "STEP_NOT_READY" | "OVERLOADED" | "BUDGET_EXCEEDED" | "APPROVAL_PENDING"
                | "APPROVAL_REJECTED",
            ) => Some("admit"),
            Some("CHECKPOINT_FAILED") => Some("checkpoint"),
            Some(_) => Some("decide"),
        };
        let answer = record.status.map(|status| format!("HTTP {status}")).or(record.outcome.clone());
        let stages = [
            ("identify", true, Some(record.agent.clone())),
            ("normalise", true, None),
            ("classify", true, Some(format!("{} ({})", record.operation, record.effect))),
            ("validate", self.presented.is_some(), None),
            ("decide", true, record.rule.clone().or(record.code.clone())),
            ("admit", record.phase != "1", record.approver.as_ref().map(|by| format!("approved by {by}"))),
            ("checkpoint", has(event::CHECKPOINTED), None),
            ("forward", record.was_sent(), answer),
            (
                "govern",
                record.was_sent(),
                self.flagged.as_ref().map(|sign| format!("the result holds {sign}")),
            ),
            ("read back", record.verdict.is_some(), record.verdict.clone()),
        ];
        let mut has_stopped = false;
        let stage = |(name, applies, detail): (_, bool, Option<String>)| match stopped_at == Some(name) {
            true => {
                has_stopped = !record.was_sent();
                Stage { name, result: "stopped", detail: record.code.clone() }
            }
            // A read-back that ran to its end has not thereby passed.
            false if name == "read back" && applies && detail.as_deref() != Some("PASS") => Stage {
                name,
                result: if detail.as_deref() == Some("FAIL") { "stopped" } else { "skipped" },
                detail,
            },
            false if has_stopped || !applies => Stage { name, result: "skipped", detail: None },
            false => Stage { name, result: "passed", detail },
        };
        stages.map(stage).into()
    }
}
