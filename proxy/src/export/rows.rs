//! A span as a row of a spreadsheet, or as an OCSF event.

use anyhow::Result;
use serde_json::{Value, json};

use crate::review::span::Span;

pub(crate) fn csv_heading() -> String {
    "time,event,status,agent,run,call,target,operation,effect,decision,code,rule,risk,outcome,http_status,verdict,by,subject,span\r\n".into()
}

pub(super) fn write_csv(out: &mut Vec<u8>, span: &Span<'_>) -> Result<()> {
    let (metadata, payload) =
        (&span.metadata, span.metadata.handoff.as_ref().map(|envelope| &envelope.payload));
    let [call, risk, status] = [
        span.step_id.map(|call| call.to_string()),
        metadata.risk.as_ref().map(|risk| risk.score.to_string()),
        metadata.status.map(|status| status.to_string()),
    ];
    let cells = [
        Some(span.timestamp),
        Some(span.event_type),
        Some(span.status),
        Some(&*span.agent_name),
        Some(span.workflow_id),
        call.as_deref(),
        payload.map(|payload| &*payload.instruction),
        payload.map(|payload| &*payload.context),
        payload.map(|payload| payload.data.effect),
        metadata.decision,
        metadata.code,
        metadata.rule.as_deref(),
        risk.as_deref(),
        metadata.outcome,
        status.as_deref(),
        metadata.verdict,
        metadata.by.as_deref(),
        metadata.subject.as_deref(),
        Some(span.span_id),
    ];
    let mut builder = csv::WriterBuilder::new();
    // Quoted throughout, for spreadsheets that split on semicolons.
    builder.terminator(csv::Terminator::CRLF).quote_style(csv::QuoteStyle::Always).buffer_capacity(1024);
    let mut writer = builder.from_writer(out);
    writer.write_record(cells.map(|cell| as_text(cell.unwrap_or_default())))?;
    Ok(writer.flush()?)
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_text(cell: &str) -> String {
    let guard = |part: &str| {
        let is_formula =
            part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    crate::terminal::inert(cell).split_inclusive(';').map(guard).collect()
}

/// Class 6003 of OCSF 1.3, with the security control profile.
pub(super) fn ocsf(span: &Span<'_>) -> Value {
    let (metadata, envelope) = (&span.metadata, span.metadata.handoff.as_ref());
    let activity = match envelope.map(|envelope| envelope.payload.data.effect) {
        Some("read") => (2, "Read"),
        Some(_) => (3, "Update"),
        None => (99, span.event_type),
    };
    let (action, disposition, severity) = match (metadata.decision, metadata.verdict) {
        (Some("refused" | "held"), _) => (2, 2, 3),
        (Some("would_refuse"), _) => (1, 15, 2),
        (Some(_), _) => (1, 1, 1),
        (_, Some("FAIL")) => (0, 15, 4),
        _ => (0, 17, 1),
    };
    let mut event = json!({
        "category_uid": 6,
        "class_uid": 6003,
        "activity_id": activity.0,
        "activity_name": activity.1,
        "type_uid": 600_300 + activity.0,
        "time": span.time().as_millisecond(),
        "severity_id": severity,
        "status_id": if span.status == "SUCCESS" { 1 } else { 2 },
        "status_code": metadata.code,
        "action_id": action,
        "disposition_id": disposition,
        "message": envelope.map_or(span.event_type, |envelope| &envelope.payload.instruction),
        "metadata": {
            "version": "1.3.0",
            "profiles": ["security_control"],
            "product": { "name": "veda", "vendor_name": "veda", "version": env!("CARGO_PKG_VERSION") },
            "uid": span.span_id,
            "event_code": span.event_type,
            "correlation_uid": span.step_id,
        },
        "actor": { "user": { "name": span.agent_name }, "session": { "uid": span.workflow_id } },
        "src_endpoint": { "name": span.agent_name },
        "dst_endpoint": envelope.map(|envelope| json!({ "name": envelope.target_agent })),
        "api": { "operation": envelope.map_or(span.event_type, |envelope| &envelope.payload.context) },
        "unmapped": {
            "decision": metadata.decision,
            "rule": metadata.rule,
            "risk": metadata.risk.as_ref().map(|risk| risk.score),
            "outcome": metadata.outcome,
            "http_status": metadata.status,
            "verdict": metadata.verdict,
            "subject": metadata.subject,
        },
    });
    veda_handoff::canonical::discard_null_members(&mut event);
    event
}
