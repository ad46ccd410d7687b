CREATE TABLE outbox (
    id INTEGER PRIMARY KEY, incident TEXT NOT NULL, event TEXT NOT NULL,
    destination TEXT NOT NULL, host TEXT NOT NULL, url TEXT, queued REAL NOT NULL,
    outcome TEXT NOT NULL DEFAULT 'waiting', due REAL NOT NULL DEFAULT 0, throttled INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0, tried REAL, failure TEXT,
    UNIQUE (incident, destination, event)
);
CREATE INDEX outbox_waiting ON outbox (destination) WHERE outcome = 'waiting';
