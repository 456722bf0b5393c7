CREATE TABLE marks (
  scope TEXT NOT NULL,
  mark TEXT NOT NULL,
  tally BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  PRIMARY KEY (scope, mark)
);
CREATE INDEX marks_by_expiry ON marks (expires_at);

CREATE TABLE steps (
  instance TEXT NOT NULL,
  step TEXT NOT NULL,
  call TEXT NOT NULL,
  needs_verdict BIGINT NOT NULL,
  attempts BIGINT NOT NULL,
  ending TEXT,
  verdict TEXT,
  expires_at BIGINT NOT NULL,
  PRIMARY KEY (instance, step)
);
CREATE INDEX steps_by_call ON steps (call);
CREATE INDEX steps_by_expiry ON steps (expires_at);

CREATE TABLE notes (kind TEXT NOT NULL, subject TEXT NOT NULL, size BIGINT NOT NULL, note TEXT NOT NULL, PRIMARY KEY (kind, subject));

CREATE TABLE reviews (kind TEXT PRIMARY KEY, seen_until TEXT NOT NULL, muted_until BIGINT NOT NULL);

CREATE TABLE view_changes (tally BIGINT NOT NULL);
INSERT INTO view_changes VALUES (0);

ALTER TABLE processes ADD COLUMN home TEXT NOT NULL DEFAULT '';
ALTER TABLE processes ADD COLUMN seen_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX processes_by_home ON processes (home);
ALTER TABLE jobs ADD COLUMN home TEXT NOT NULL DEFAULT '';
