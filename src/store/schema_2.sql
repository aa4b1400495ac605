-- The repositories that were used lately, which the pool keeps standbys for. Each is a RepoUse as JSON.
CREATE TABLE repo_uses (repo_use TEXT NOT NULL) STRICT;
