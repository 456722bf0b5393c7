CREATE TABLE nonce_registry (
  nonce TEXT PRIMARY KEY,
  created_at BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  source_agent TEXT NOT NULL,
  workflow_id TEXT NOT NULL
);
CREATE INDEX nonce_registry_by_expiry ON nonce_registry (expires_at);

CREATE TABLE halts (agent TEXT PRIMARY KEY, halted_by TEXT NOT NULL, halted_at BIGINT NOT NULL);

CREATE TABLE processes (id TEXT PRIMARY KEY, role TEXT NOT NULL, listeners TEXT NOT NULL);

CREATE TABLE locks (resource TEXT NOT NULL, holder TEXT NOT NULL, process TEXT NOT NULL, PRIMARY KEY (resource, holder));

CREATE TABLE rate_leases (id TEXT PRIMARY KEY, counter TEXT NOT NULL, tokens BIGINT NOT NULL, usable_until BIGINT NOT NULL);
CREATE INDEX rate_leases_by_counter ON rate_leases (counter, usable_until);
CREATE TABLE rate_counters (counter TEXT PRIMARY KEY, tokens BIGINT NOT NULL, expires_at BIGINT NOT NULL);

CREATE TABLE tool_pins (server TEXT NOT NULL, tool TEXT NOT NULL, pinned TEXT NOT NULL, offered TEXT, PRIMARY KEY (server, tool));
CREATE INDEX tool_pins_changed ON tool_pins (server, tool) WHERE offered IS NOT NULL;

CREATE TABLE jobs (
  call TEXT PRIMARY KEY,
  position BIGINT NOT NULL UNIQUE,
  run TEXT NOT NULL,
  task TEXT,
  state TEXT NOT NULL,
  process TEXT NOT NULL,
  created_at BIGINT NOT NULL,
  due_at BIGINT,
  resource TEXT,
  marker TEXT,
  job TEXT NOT NULL
);
CREATE INDEX jobs_by_run ON jobs (run);
CREATE INDEX jobs_by_task ON jobs (task) WHERE task IS NOT NULL;
CREATE INDEX jobs_pending ON jobs (process) WHERE state = 'pending';
CREATE INDEX jobs_due ON jobs (process, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX jobs_by_resource ON jobs (resource, position) WHERE resource IS NOT NULL;
CREATE INDEX jobs_by_marker ON jobs (marker) WHERE marker IS NOT NULL;

CREATE TABLE approvals (
  key TEXT PRIMARY KEY,
  state TEXT NOT NULL,
  answered_by TEXT NOT NULL,
  expires_at BIGINT NOT NULL,
  spent_at BIGINT NOT NULL
);
CREATE INDEX approvals_by_expiry ON approvals (expires_at);
CREATE INDEX approvals_answered ON approvals (expires_at) WHERE state IN ('approved', 'rejected');
