-- A B-tree takes no key over about 2,700 bytes, and a resource is named by a URL.
ALTER TABLE locks DROP CONSTRAINT locks_pkey;
ALTER TABLE locks REPLICA IDENTITY FULL;
DROP INDEX jobs_by_resource;
CREATE INDEX jobs_by_resource ON jobs USING hash (resource);

CREATE TABLE audit_ledger (
  stream TEXT NOT NULL,
  sequence BIGINT NOT NULL,
  line TEXT NOT NULL,
  span_id TEXT,
  workflow_id TEXT,
  step_id TEXT,
  agent_name TEXT,
  agent_version TEXT,
  event_type TEXT,
  timestamp TIMESTAMPTZ,
  status TEXT,
  metadata JSON,
  prev_hmac TEXT,
  hmac TEXT,
  PRIMARY KEY (stream, sequence)
);

CREATE FUNCTION audit_ledger_is_append_only() RETURNS trigger LANGUAGE plpgsql SET search_path = '' AS $$
BEGIN
  RAISE EXCEPTION 'audit_ledger is append-only';
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_ledger
  FOR EACH STATEMENT EXECUTE FUNCTION audit_ledger_is_append_only();

CREATE TABLE pipeline_log (
  workflow_id TEXT PRIMARY KEY,
  agent_name TEXT,
  status TEXT NOT NULL,
  data_status TEXT,
  started_at TIMESTAMPTZ NOT NULL,
  ended_at TIMESTAMPTZ NOT NULL,
  duration_ms BIGINT GENERATED ALWAYS AS (extract(epoch FROM ended_at - started_at) * 1000) STORED,
  gates_passed BIGINT NOT NULL,
  error_count BIGINT NOT NULL,
  span_count BIGINT NOT NULL
);

CREATE TABLE ledger_streams (
  stream TEXT PRIMARY KEY,
  records BIGINT NOT NULL,
  bytes BIGINT NOT NULL,
  detail_bytes BIGINT NOT NULL,
  erasures BIGINT NOT NULL DEFAULT 0,
  is_closed BIGINT NOT NULL
);

CREATE TABLE call_details (
  stream TEXT NOT NULL,
  ends_at BIGINT NOT NULL,
  created_at BIGINT NOT NULL,
  sealed TEXT NOT NULL,
  PRIMARY KEY (stream, ends_at)
);

CREATE TABLE checkpoints (name TEXT PRIMARY KEY, saved_at BIGINT NOT NULL, sealed TEXT NOT NULL);

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
