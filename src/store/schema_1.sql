CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    name TEXT UNIQUE,
    open_key TEXT UNIQUE,
    -- Whether it needs actors at boot.
    live INTEGER NOT NULL,
    transcript_bytes INTEGER NOT NULL DEFAULT 0,
    -- A SessionRecord as JSON. It holds the stream's cursor.
    record TEXT NOT NULL
) STRICT;
CREATE INDEX live_sessions ON sessions (id) WHERE live;

-- Every prompt's key, so that a repeat is the same turn.
CREATE TABLE turns (
    session TEXT NOT NULL,
    key TEXT NOT NULL,
    turn INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (session, key)
) STRICT, WITHOUT ROWID;

-- A run of consecutive events, as the JSON lines that clients get. A row per event would be far slower.
CREATE TABLE chunks (
    session TEXT NOT NULL,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    -- Whether a full transcript may give it up.
    expendable INTEGER NOT NULL,
    lines BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX chunks_in_order ON chunks (session, last_seq);
CREATE INDEX expendable_chunks ON chunks (session, last_seq) WHERE expendable;
