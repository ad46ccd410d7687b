CREATE TABLE runs (id TEXT PRIMARY KEY, started REAL NOT NULL, record BLOB NOT NULL);
CREATE TABLE steps (
    run TEXT NOT NULL, process TEXT NOT NULL, sequence INTEGER NOT NULL, rank INTEGER NOT NULL,
    phase TEXT NOT NULL, step INTEGER NOT NULL, time REAL NOT NULL, height REAL NOT NULL,
    record BLOB NOT NULL, UNIQUE (run, process, sequence)
);
CREATE INDEX steps_in_order ON steps (run, rank, phase, step, height);
CREATE TABLE rollups (
    run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, topic TEXT NOT NULL, width INTEGER NOT NULL,
    bucket INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (run, rank, phase, topic, width, bucket)
);
CREATE TABLE ranks (run TEXT NOT NULL, rank INTEGER NOT NULL, PRIMARY KEY (run, rank));
CREATE TABLE epochs (
    run TEXT NOT NULL, epoch INTEGER NOT NULL, first_step INTEGER NOT NULL, PRIMARY KEY (run, epoch)
);
CREATE TABLE incidents (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, severity TEXT NOT NULL, time REAL NOT NULL,
    revision INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX incidents_of_run ON incidents (run, severity);
CREATE TABLE acknowledgements (incident TEXT PRIMARY KEY, time REAL NOT NULL);
