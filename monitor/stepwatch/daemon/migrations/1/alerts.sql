CREATE TABLE outbox (
    id INTEGER PRIMARY KEY, incident TEXT NOT NULL, url TEXT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0,
    outcome TEXT NOT NULL DEFAULT 'waiting', tried REAL, failure TEXT
);
CREATE INDEX outbox_by_outcome ON outbox (outcome, due);
