-- A store as format 1 wrote it. This must never change.
BEGIN TRANSACTION;
CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    endpoint TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    completion_window TEXT NOT NULL,
    metadata TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    keep_seconds INTEGER NOT NULL,
    output_file_id TEXT NOT NULL,
    error_file_id TEXT NOT NULL,
    status TEXT NOT NULL,
    model TEXT,
    model_digest TEXT,
    in_progress_at INTEGER,
    cancelling_at INTEGER,
    finished_at INTEGER,
    total INTEGER NOT NULL,
    input_done INTEGER NOT NULL,
    output_bytes INTEGER NOT NULL,
    error_bytes INTEGER NOT NULL,
    completed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    problems TEXT NOT NULL
);
INSERT INTO "batches" VALUES(1,'batch_1','/v1/embeddings','file-111111111111111111111111','24h','null',10,99,50,'file-222222222222222222222222','file-333333333333333333333333','in_progress','m','digest',11,NULL,NULL,2,1,4,0,1,0,1,'[]');
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    is_removed INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "files" VALUES(1,'file-111111111111111111111111','name','batch',5,10,20,0);
CREATE INDEX files_to_remove ON files (expires_at) WHERE NOT is_removed;
CREATE INDEX unfinished_batches ON batches (input_file_id) WHERE finished_at IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('files',1);
INSERT INTO "sqlite_sequence" VALUES('batches',1);
COMMIT;
PRAGMA application_id = 2020368750;
PRAGMA user_version = 1;
