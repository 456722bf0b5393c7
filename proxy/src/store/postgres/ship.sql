-- Adds lines to a stream, and to their runs' totals. Sending the same lines again adds nothing.
WITH given AS (
  SELECT line, ?2 + number AS sequence, replace(line, '\u0000', '\ufffd')::json AS span
  FROM unnest(string_to_array(?3, E'\n')) WITH ORDINALITY AS lines (line, number)
), added AS (
  INSERT INTO audit_ledger
  SELECT ?1, sequence, line, fields.*
  FROM given, json_to_record(span) AS fields (
    span_id TEXT, workflow_id TEXT, step_id TEXT, agent_name TEXT, agent_version TEXT, event_type TEXT,
    timestamp TIMESTAMPTZ, status TEXT, metadata JSON, prev_hmac TEXT, hmac TEXT
  )
  ON CONFLICT DO NOTHING
  RETURNING workflow_id, step_id, agent_name, event_type, timestamp, status, line
), runs AS (
  INSERT INTO pipeline_log AS earlier
    (workflow_id, agent_name, status, data_status, started_at, ended_at, gates_passed, error_count, span_count)
  SELECT workflow_id, min(agent_name),
    CASE WHEN bool_or(event_type = 'AGENT_COMPLETE') THEN 'COMPLETED' ELSE 'RUNNING' END,
    max(split_part(nullif(split_part(line, '"DATA_STATUS":"', 2), ''), '"', 1)), min(timestamp), max(timestamp),
    sum((length(line) - length(replace(replace(line, '_cleared":true', '_cleared":tru'), '_passed":true', '_passed":tru')))),
    count(*) FILTER (WHERE status != 'SUCCESS'), count(*)
  FROM added WHERE step_id IS NOT NULL OR event_type IN ('RUN_STARTED', 'AGENT_COMPLETE')
  GROUP BY workflow_id ORDER BY workflow_id
  ON CONFLICT (workflow_id) DO UPDATE SET
    status = least(earlier.status, excluded.status), data_status = greatest(earlier.data_status, excluded.data_status),
    started_at = least(earlier.started_at, excluded.started_at), ended_at = greatest(earlier.ended_at, excluded.ended_at),
    gates_passed = earlier.gates_passed + excluded.gates_passed, error_count = earlier.error_count + excluded.error_count,
    span_count = earlier.span_count + excluded.span_count
), details AS (
  INSERT INTO call_details SELECT ?1, ?6, ?8, ?9 WHERE ?9 != '' ON CONFLICT DO NOTHING
)
INSERT INTO ledger_streams AS earlier (stream, records, bytes, detail_bytes, is_closed) VALUES (?1, ?4, ?5, ?6, ?7)
ON CONFLICT (stream) DO UPDATE SET
  records = greatest(earlier.records, ?4), bytes = greatest(earlier.bytes, ?5),
  detail_bytes = greatest(earlier.detail_bytes, ?6), is_closed = greatest(earlier.is_closed, ?7)
