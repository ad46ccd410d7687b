CREATE TABLE processes (
    run TEXT NOT NULL, process TEXT NOT NULL, settled INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (run, process)
);
