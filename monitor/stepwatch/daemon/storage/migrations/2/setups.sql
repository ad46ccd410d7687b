CREATE TABLE setups (
    run TEXT NOT NULL, id TEXT NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL, revision INTEGER NOT NULL,
    first_step INTEGER NOT NULL, record BLOB NOT NULL, UNIQUE (run, id)
);
CREATE INDEX setups_in_order ON setups (run, attempt, time);
CREATE TABLE files (
    run TEXT NOT NULL, path TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (run, path)
) WITHOUT ROWID;
-- A text is stored once, however many runs have used it.
CREATE TABLE texts (digest TEXT PRIMARY KEY, record BLOB NOT NULL);
-- The bytes are the MessagePack of `"superseded": true`.
UPDATE incidents SET severity = 'superseded' WHERE instr(record, x'aa73757065727365646564c3');
