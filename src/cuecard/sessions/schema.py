"""The tables of the SQL store, and the migrations that lead to them."""

from collections.abc import Callable

from cuecard.core.errors import SessionError
from cuecard.sessions.database import Database


def _define(db: Database, script: str) -> None:
    for statement in script.format(compact=db.COMPACT).split(";"):
        db.run(statement)


# SQLite accepts PostgreSQL's type names.
_INITIAL = """
    CREATE TABLE cuecard_sessions (
        key BYTEA PRIMARY KEY, id BIGINT NOT NULL,
        app_name TEXT NOT NULL, user_id TEXT NOT NULL, session_id TEXT NOT NULL,
        title BYTEA NOT NULL, turns BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
        progress BYTEA NOT NULL, messages BIGINT NOT NULL, calls BIGINT NOT NULL);
    CREATE INDEX cuecard_sessions_by_user ON cuecard_sessions (user_id);
    CREATE INDEX cuecard_sessions_by_id ON cuecard_sessions (session_id);
    CREATE INDEX cuecard_sessions_by_use ON cuecard_sessions (updated_at);
    CREATE TABLE cuecard_leases (
        key BYTEA PRIMARY KEY, holder BIGINT NOT NULL, token BIGINT NOT NULL,
        saves BIGINT NOT NULL) {compact};
    CREATE TABLE cuecard_messages (
        session BIGINT, position BIGINT, body BYTEA NOT NULL, PRIMARY KEY (session, position));
    CREATE TABLE cuecard_calls (
        session BIGINT, position BIGINT, turn BIGINT NOT NULL, body BYTEA NOT NULL,
        chunks BYTEA NOT NULL, PRIMARY KEY (session, position));
    CREATE TABLE cuecard_state (
        owner BYTEA, name TEXT, value BYTEA NOT NULL,
        app_name TEXT NOT NULL, user_id TEXT NOT NULL, PRIMARY KEY (owner, name));
    CREATE INDEX cuecard_state_by_user ON cuecard_state (user_id);
    CREATE TABLE cuecard_chunks (hash BYTEA PRIMARY KEY, body BYTEA NOT NULL);
    CREATE TABLE cuecard_links (parent BYTEA, child BYTEA, PRIMARY KEY (parent, child)) {compact};
    CREATE INDEX cuecard_links_by_child ON cuecard_links (child)
"""

_FACTS_AND_PARTS = """
    DROP TABLE cuecard_leases;
    CREATE TABLE cuecard_leases (
        key BYTEA PRIMARY KEY, holder BIGINT NOT NULL, token BIGINT NOT NULL, saves BIGINT NOT NULL,
        app_name TEXT NOT NULL, user_id TEXT NOT NULL, session_id TEXT NOT NULL) {compact};
    ALTER TABLE cuecard_sessions ADD COLUMN facts BIGINT NOT NULL DEFAULT 0;
    DROP INDEX cuecard_sessions_by_user;
    CREATE INDEX cuecard_sessions_by_user ON cuecard_sessions (user_id, updated_at);
    CREATE TABLE cuecard_facts (
        session BIGINT, position BIGINT, turn BIGINT NOT NULL, body BYTEA NOT NULL,
        PRIMARY KEY (session, position));
    ALTER TABLE cuecard_calls RENAME COLUMN chunks TO parts;
    ALTER TABLE cuecard_calls ADD COLUMN version TEXT NOT NULL DEFAULT '';
    CREATE TABLE cuecard_parts (hash BYTEA PRIMARY KEY, body BYTEA NOT NULL);
    CREATE TABLE cuecard_uses (session BIGINT, part BYTEA, PRIMARY KEY (session, part)) {compact};
    CREATE INDEX cuecard_uses_by_part ON cuecard_uses (part)
"""


def _facts_and_parts(db: Database) -> None:
    from cuecard.sessions import version_1

    if any(db.is_alive(holder) for (holder,) in db.run("SELECT holder FROM cuecard_leases")):
        raise SessionError(
            f"The session store {db.place} needs an upgrade, but an earlier release of Cuecard is "
            "taking a turn in it. Stop that process, and try again."
        )
    _define(db, _FACTS_AND_PARTS)
    version_1.split_prompts(db)
    version_1.split_attachments(db)
    _define(db, "DROP TABLE cuecard_chunks; DROP TABLE cuecard_links")


# Append only. The schema's version is the number applied.
MIGRATIONS: dict[str, Callable[[Database], None]] = {
    "initial": lambda db: _define(db, _INITIAL),
    "facts and parts": _facts_and_parts,
}


APPLIED = "SELECT count(*) FROM cuecard_migrations"


def version(db: Database) -> int:
    return checked(db, db.run(APPLIED)[0][0]) if db.run(db.HAS_SCHEMA) else 0


def checked(db: Database, applied: int) -> int:
    if applied > len(MIGRATIONS):
        raise SessionError(
            f"The session store {db.place} is from a newer release of Cuecard (schema "
            f"{applied}; this one knows {len(MIGRATIONS)}). Upgrade, or use another store."
        )
    return applied


def migrate(db: Database) -> None:
    """Apply what is missing, all of it or none."""
    with db.transaction("exclusive"):
        db.run("CREATE TABLE IF NOT EXISTS cuecard_migrations (name TEXT PRIMARY KEY)")
        # Asked again under the lock: another process may have been here first.
        for name, apply in list(MIGRATIONS.items())[version(db) :]:
            apply(db)
            db.run("INSERT INTO cuecard_migrations VALUES (?)", name)
