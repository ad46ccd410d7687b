CREATE TABLE runs (id TEXT PRIMARY KEY, started REAL NOT NULL, record BLOB NOT NULL);
CREATE TABLE incidents (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, severity TEXT NOT NULL, time REAL NOT NULL,
    revision INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX incidents_of_run ON incidents (run, severity);
CREATE TABLE acknowledgements (incident TEXT PRIMARY KEY, time REAL NOT NULL);
CREATE TABLE epochs (
    run TEXT NOT NULL, epoch INTEGER NOT NULL, first_step INTEGER NOT NULL, PRIMARY KEY (run, epoch)
) WITHOUT ROWID;
-- The ranges of sequence numbers that have arrived from each process, and how many steps it says it has dropped.
CREATE TABLE received (
    run TEXT NOT NULL, process TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
    PRIMARY KEY (run, process, last)
) WITHOUT ROWID;
CREATE TABLE drops (
    run TEXT NOT NULL, process TEXT NOT NULL, steps INTEGER NOT NULL, PRIMARY KEY (run, process)
) WITHOUT ROWID;
CREATE TABLE streams (
    run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, first_step INTEGER NOT NULL,
    last_step INTEGER NOT NULL, loose_steps INTEGER NOT NULL, loose_bytes INTEGER NOT NULL, updated REAL NOT NULL,
    pace BLOB NOT NULL, UNIQUE (run, rank, phase)
);
CREATE TABLE blocks (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, process TEXT NOT NULL,
    state INTEGER NOT NULL, first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, last_sequence INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX blocks_in_order ON blocks (run, rank, phase, state, last_step, first_step);
CREATE INDEX blocks_of_process ON blocks (run, process, last_sequence);
CREATE INDEX blocks_to_thin ON blocks (id) WHERE state = 1;
CREATE TABLE rollups (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, topic TEXT NOT NULL,
    width INTEGER NOT NULL, passed_on INTEGER NOT NULL, first_step INTEGER NOT NULL, last_step INTEGER NOT NULL,
    record BLOB
);
CREATE INDEX rollups_in_order ON rollups (run, rank, phase, topic, width, passed_on, last_step, first_step);
CREATE TABLE epoch_labels (
    run TEXT NOT NULL, rank INTEGER NOT NULL, phase TEXT NOT NULL, epoch INTEGER NOT NULL, record BLOB NOT NULL,
    UNIQUE (run, rank, phase, epoch)
);
