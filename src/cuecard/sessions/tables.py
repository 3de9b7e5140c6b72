"""The transactions of the SQL store, written once for SQLite and PostgreSQL.

Rows are written in the order of their keys, so that two servers seldom deadlock.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from cuecard.core.errors import SessionError
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord, Prompt
from cuecard.sessions import chunks, rules
from cuecard.sessions.base import Session, SessionInfo, SessionKey
from cuecard.sessions.database import Damaged, Database, Row, random_id
from cuecard.sessions.rules import Filter, Owner

encode = msgspec.json.encode
decode_message = msgspec.json.Decoder(Message).decode
_decode_call = msgspec.json.Decoder(CallRecord).decode
_decode_texts = msgspec.json.Decoder(tuple[Prompt, str]).decode
_NO_PROMPT = Prompt(())
_ALL = 2**62  # as a LIMIT


class Head(Struct):
    """A row of `cuecard_sessions`."""

    key: bytes
    id: int  # new each time that a session is created, which a cache can tell by
    app_name: str
    user_id: str  # empty for none
    session_id: str
    title: bytes = b""
    turns: int = 0
    created_at: float = 0.0
    updated_at: float = 0.0
    progress: bytes = b""
    messages: int = 0
    calls: int = 0

    def info(self) -> SessionInfo:
        key = self.app_name, self.user_id or None, self.session_id
        return SessionInfo(*key, self.title.decode(), self.turns, self.created_at, self.updated_at)


class Claim(Struct):
    """A turn's hold on a session. It may write for as long as the lease row has its token."""

    session: SessionKey
    key: bytes
    token: int
    failed: set[int] = set()  # the saves that it was told had failed


class Save(Struct):
    claim: Claim
    number: int  # from 1 in each turn, so that one repeated after a lost reply is stored once
    title: str
    turns: int
    messages: list[bytes]
    state: list[tuple[Owner, str, bytes | None]]
    calls: list[tuple[int, bytes, bytes]]  # as `encode_call` gives them
    progress: bytes
    linked: Sequence[bytes]  # chunks that the session is known to use already


class Saved(Struct):
    head: Head
    linked: Sequence[bytes]


def key_of(owner: Owner) -> bytes:
    return chunks.digest(encode(list(owner)))


def encode_call(call: CallRecord) -> tuple[int, bytes, bytes]:
    """The turn, what is particular to this call, and the texts that others may share."""
    particular = replace(call, prompt=_NO_PROMPT, late="")
    return call.turn, encode(particular), encode((call.prompt, call.late))


def claim(db: Database, claims: list[Claim]) -> list[tuple[Head | None, dict[str, bytes]] | None]:
    """Take the leases that are free, and give those sessions' heads and state."""
    with db.transaction("write"):
        db.version()  # a newer release may have migrated the store since it was opened
        me, keys = db.holder(), sorted([c.key for c in claims])
        held = _leases(db, keys)
        # Our own rows are left over, since turns queue up within a process before they get here.
        gone = {h for h in {row[1] for row in held.values()} if h == me or not db.is_alive(h)}
        stale = [(key, token) for key, holder, token, _ in held.values() if holder in gone]
        db.run_all(_delete_pairs("leases", "key, token"), stale)
        free = [c for c in claims if c.key not in held or held[c.key][1] in gone]
        rows = sorted([(c.key, me, c.token, 0) for c in free])
        db.run_all("INSERT INTO cuecard_leases VALUES {} ON CONFLICT DO NOTHING", rows)
        tokens = {row[2] for row in _leases(db, keys).values()}
        won = [c for c in claims if c.token in tokens]
        heads = _heads(db, [c.key for c in won])
        states = _states(db, [rules.owners(c.session) for c in won])
    found = {c.token: (heads.get(c.key), state) for c, state in zip(won, states, strict=True)}
    return [found.get(c.token) for c in claims]


def release(db: Database, claims: list[Claim]) -> list[None]:
    with db.transaction("write"):
        db.run_all(
            _delete_pairs("leases", "key, token"), sorted([(c.key, c.token) for c in claims])
        )
    return [None] * len(claims)


def save(db: Database, saves: list[Save]) -> list[Saved | SessionError | None]:
    """Store each save whose turn still holds its lease. None for one that is stored already."""
    bodies: chunks.Bodies = {}
    roots = [[chunks.cut(texts, bodies) for _, _, texts in s.calls] for s in saves]
    results: list[Saved | SessionError | None] = []
    messages: list[Row] = []
    calls: list[Row] = []
    links: set[tuple[bytes, bytes]] = set()
    state: list[tuple[Owner, str, bytes | None]] = []
    renewed: dict[bytes, Row] = {}
    with db.transaction("write"):
        me, keys = db.holder(), sorted({s.claim.key for s in saves})
        leases, heads = _leases(db, keys, db.FOR_UPDATE), _heads(db, keys)
        for s, prompts in zip(saves, roots, strict=True):
            key, (app, user, name) = s.claim.key, s.claim.session
            _, _, token, last = leases.get(key, (None,) * 4)
            # A save can be stored though its reply was lost. That turn no longer knows its history.
            if token != s.claim.token or last in s.claim.failed:
                results.append(rules.lost(s.claim.session))
                continue
            if s.number <= last:
                results.append(None)
                continue
            now = time.time()
            head = heads.get(key) or Head(key, random_id(), app, user or "", name, created_at=now)
            messages += [(head.id, n, body) for n, body in enumerate(s.messages, head.messages)]
            for n, ((turn, body, _), names) in enumerate(zip(s.calls, prompts, strict=True)):
                calls.append((head.id, head.calls + n, turn, body, b"".join(names)))
                links |= {(key, chunk) for chunk in names if chunk not in s.linked}
            state += s.state
            renewed[key] = key, me, token, s.number
            heads[key] = head = replace(
                head,
                title=head.title or s.title.encode(),
                turns=max(head.turns, s.turns),
                updated_at=now,
                progress=s.progress,
                messages=head.messages + len(s.messages),
                calls=head.calls + len(s.calls),
            )
            results.append(Saved(head, prompts[-1] if prompts else s.linked))
        db.run_all(_upsert("leases", "key", "holder saves"), renewed.values())
        db.run_all(
            _upsert("sessions", "key", "title turns updated_at progress messages calls"),
            [astuple(heads[key]) for key in renewed],
        )
        db.run_all("INSERT INTO cuecard_messages VALUES {}", messages)
        db.run_all("INSERT INTO cuecard_calls VALUES {}", calls)
        chunks.store(db, links, bodies)
        _write_state(db, state)
    return results


def save_shared(db: Database, saves: list[list[tuple[Owner, str, bytes | None]]]) -> list[None]:
    with db.transaction("write"):
        db.version()  # a newer release may have migrated the store since it was opened
        _write_state(db, [change for changes in saves for change in changes])
    return [None] * len(saves)


def _write_state(db: Database, given: list[tuple[Owner, str, bytes | None]]) -> None:
    state = {
        (key_of(owner), name): (value or b"", owner[0], owner[1] if len(owner) == 2 else "")
        for owner, name, value in given
    }
    changes = [(*where, *state[where]) for where in sorted(state)]
    # A key is removed by emptying it first, so that one statement takes every lock in order.
    db.run_all(_upsert("state", "owner, name", "value"), changes)
    removed = [change[:2] for change in changes if not change[2]]
    db.run_all(_delete_pairs("state", "owner, name"), removed)


def delete(db: Database, which: Filter, limit: int) -> list[bytes]:
    """Delete up to `limit` sessions, and give their keys. A running turn loses its lease."""
    with db.transaction("exclusive"):
        heads = find(db, which, limit)
        keys, ids = [head.key for head in heads], [head.id for head in heads]
        db.run_all("DELETE FROM cuecard_sessions WHERE key IN ({})", keys)
        db.run_all("DELETE FROM cuecard_leases WHERE key IN ({})", keys)
        db.run_all("DELETE FROM cuecard_state WHERE owner IN ({})", keys)
        db.run_all("DELETE FROM cuecard_messages WHERE session IN ({})", ids)
        db.run_all("DELETE FROM cuecard_calls WHERE session IN ({})", ids)
        chunks.forget(db, keys)
        if which.forgets_user:
            where, values = _where(which)
            db.run(f"DELETE FROM cuecard_state WHERE {where}", *values)
    return keys


def scrub(db: Database, requests: list[None]) -> list[None]:
    db.scrub()
    return requests


def find(db: Database, which: Filter, limit: int | None) -> list[Head]:
    where, values = _where(which)
    query = f"SELECT * FROM cuecard_sessions WHERE {where} ORDER BY updated_at DESC LIMIT ?"
    return [
        Head(*row) for row in db.run(query, *values, _ALL if limit is None else min(limit, _ALL))
    ]


def read_messages(db: Database, head: Head, start: int) -> list[bytes]:
    rows = db.run(
        "SELECT body FROM cuecard_messages WHERE session = ? AND position >= ? AND position < ? "
        "ORDER BY position",
        *(head.id, start, head.messages),
    )
    if len(rows) != head.messages - start:
        now = _heads(db, [head.key]).get(head.key)
        if now is None or now.id != head.id:
            raise rules.lost(SessionKey(head.app_name, head.user_id, head.session_id))
        raise Damaged(f"messages of session {head.session_id!r} are missing")
    return [body for (body,) in rows]


def read_session(db: Database, session: SessionKey) -> Session | None:
    for head in _heads(db, [key_of(session)]).values():
        messages = [decode_message(body) for body in read_messages(db, head, 0)]
        state = read_state(db, rules.owners(session))
        return Session(*astuple(head.info()) + (state, messages, head.progress))  # noqa: RUF005
    return None


def read_state(db: Database, owners: Sequence[Owner]) -> dict[str, object]:
    return rules.decode_state(_states(db, [owners])[0])


def read_calls(db: Database, session: SessionKey, turn: int | None) -> list[CallRecord]:
    rows = db.run(
        "SELECT body, chunks FROM cuecard_sessions JOIN cuecard_calls ON session = id "
        f"WHERE key = ? {'' if turn is None else 'AND turn = ?'} ORDER BY position",
        *[key_of(session)] + ([] if turn is None else [turn]),
    )
    roots = {joined: chunks.split_names(joined) for _, joined in rows}
    bodies = chunks.load(db, [name for names in roots.values() for name in names])
    texts = {joined: _decode_texts(chunks.join(names, bodies)) for joined, names in roots.items()}
    return [replace(_decode_call(b), prompt=texts[j][0], late=texts[j][1]) for b, j in rows]


def _heads(db: Database, keys: Iterable[bytes]) -> dict[bytes, Head]:
    rows = db.run_all("SELECT * FROM cuecard_sessions WHERE key IN ({})", keys)
    return {row[0]: Head(*row) for row in rows}


def _leases(db: Database, keys: list[bytes], lock: str = "") -> dict[bytes, Row]:
    query = "SELECT key, holder, token, saves FROM cuecard_leases WHERE key IN ({}) ORDER BY key "
    return {row[0]: row for row in db.run_all(query + lock, keys)}


def _states(db: Database, groups: list[Sequence[Owner]]) -> list[dict[str, bytes]]:
    """For each group of owners, all that they hold."""
    keys = {owner: key_of(owner) for group in groups for owner in group}
    held = defaultdict(list)
    query = "SELECT owner, name, value FROM cuecard_state WHERE owner IN ({})"
    for key, name, value in sorted(db.run_all(query, keys.values())):
        held[key].append((name, value))
    return [dict(item for owner in group for item in held[keys[owner]]) for group in groups]


def _upsert(table: str, key: str, columns: str) -> str:
    updates = ", ".join(f"{column} = excluded.{column}" for column in columns.split())
    return f"INSERT INTO cuecard_{table} VALUES {{}} ON CONFLICT ({key}) DO UPDATE SET {updates}"


def _delete_pairs(table: str, columns: str) -> str:
    # With the inner SELECT, SQLite uses the index.
    return f"DELETE FROM cuecard_{table} WHERE ({columns}) IN (SELECT * FROM (VALUES {{}}) AS gone)"


def _where(which: Filter) -> tuple[str, list[object]]:
    tests = "app_name = ?", "user_id = ?", "session_id = ?", "updated_at < ?"
    given: dict[str, object] = {t: v for t, v in zip(tests, which, strict=True) if v is not None}
    if None not in which[:3]:  # one session, whatever index the planner would have picked
        given["key = ?"] = key_of((which.app_name, which.user_id or None, which.session_id))
    return " AND ".join(given) or "1 = 1", list(given.values())
