"""The transactions of the SQL store, written once for SQLite and PostgreSQL.

A call's prompt is kept as parts, each under its hash, so that calls and sessions share them: the
prompt without its sections (tools, schema and settings), the late message, and each section. A
part is deleted with the last session that uses it.

Rows are written in the order of their keys, so that two servers seldom deadlock.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from cuecard.core.errors import SessionError, StaleStateError
from cuecard.core.facts import Fact
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import schema, store
from cuecard.sessions.base import HASH_BYTES, SessionInfo, SessionKey, digest, key_of
from cuecard.sessions.database import Damaged, Database, Row, random_id
from cuecard.sessions.store import Filter, Owner, Values

T = TypeVar("T")
Part = Prompt | Section | str
Parts = dict[bytes, Part]  # by hash
decode_message: Callable[[bytes], Message] = msgspec.json.Decoder(Message).decode
decode_fact: Callable[[bytes], Fact] = msgspec.json.Decoder(Fact).decode
decode_call = msgspec.json.Decoder(CallRecord).decode  # without its prompt and late message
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
    facts: int = 0

    def info(self) -> SessionInfo:
        key = self.app_name, self.user_id or None, self.session_id
        times = self.created_at, self.updated_at
        return SessionInfo(*key, self.title.decode(), self.turns, *times, self.calls)


class Claim(Struct):
    """A turn's hold on a session. It may write for as long as the lease row has its token."""

    session: SessionKey
    key: bytes
    token: int
    keep: bool
    failed: set[int] = set()  # the saves that it was told had failed

    @property
    def names(self) -> tuple[str, str, str]:
        return self.session.app_name, self.session.user_id or "", self.session.session_id

    def row(self, holder: int, saves: int) -> Row:
        return self.key, holder, self.token, saves, *self.names


class Save(Struct):
    claim: Claim
    number: int  # from 1 in each turn, so that one repeated after a lost reply is stored once
    title: str
    turns: int
    messages: list[bytes]
    calls: list[Row]  # as `encode_call` gives them
    parts: Parts  # those that the session is not known to use already
    facts: list[tuple[int, bytes]]  # with their turns
    progress: bytes
    state: Values
    expected: Values
    refresh: bool
    stale: StaleStateError | None = None  # what the last attempt found, as its reply may be lost


class Saved(Struct):
    head: Head | None  # None if an earlier attempt had stored it, or the session is not kept
    shared: dict[str, bytes] | None


def encode_call(call: CallRecord, parts: Parts) -> Row:
    """The call's row without its place. Its parts are added to `parts`."""
    names = []
    pieces: list[Part] = [replace(call.prompt, sections=()), call.late, *call.prompt.sections]
    for part in pieces:
        # An instruction is the same object at every call, and 100 kB takes 0.3 ms to hash.
        memo = part.__dict__ if isinstance(part, Section) else {}
        if "hash" not in memo:
            memo["hash"] = digest(encode(part))
        parts[memo["hash"]] = part
        names.append(memo["hash"])
    body = encode(replace(call, prompt=_NO_PROMPT, late=""))
    return call.turn, body, b"".join(names), call.version


def claim(db: Database, claims: list[Claim]) -> list[tuple[Head | None, dict[str, bytes]] | None]:
    """Take the leases that are free, and give those sessions' heads and state."""
    with db.transaction("write"):
        schema.version(db)  # a newer release may have migrated the store since it was opened
        me, keys = db.holder(), sorted([c.key for c in claims])
        held = _leases(db, keys)
        # Our own rows are left over, since turns queue up within a process before they get here.
        gone = {h for h in {row[1] for row in held.values()} if h == me or not db.is_alive(h)}
        left = [(key, token) for key, holder, token, _ in held.values() if holder in gone]
        db.run_all(_delete_pairs("leases", "key, token"), left)
        free = [c for c in claims if c.key not in held or held[c.key][1] in gone]
        db.upsert("cuecard_leases", "key", "", sorted([c.row(me, 0) for c in free]))
        tokens = {row[2] for row in _leases(db, keys).values()}
        won = [c for c in claims if c.token in tokens]
        heads = read_heads(db, [c.key for c in won])
        state = read_state(db, {owner for c in won for owner in store.owners(c.session)})
    return [
        (heads.get(c.key), store.state_of(store.owners(c.session), state))
        if c.token in tokens
        else None
        for c in claims
    ]


def release(db: Database, claims: list[Claim]) -> list[None]:
    with db.transaction("write"):
        pairs = sorted([(c.key, c.token) for c in claims])
        db.run_all(_delete_pairs("leases", "key, token"), pairs)
    return [None] * len(claims)


def save(db: Database, saves: list[Save]) -> list[Saved | SessionError]:
    """Store, in order, each save that still has its lease and finds the state as it expects."""
    results: list[Saved | SessionError] = []
    accepted: list[Save] = []
    kept: list[tuple[Save, Head]] = []  # with the session as it was before
    with db.transaction("write"):
        me, keys = db.holder(), sorted({s.claim.key for s in saves})
        leases, heads = _leases(db, keys, db.FOR_UPDATE), read_heads(db, keys)
        _lock(db, [values for s in saves for values in (s.state, s.expected)])
        readers = [s.claim.session for s in saves if s.expected or s.refresh]
        state = read_state(db, {owner for key in readers for owner in store.owners(key)[:2]})
        for s in saves:
            key, head = s.claim.key, None
            _, _, token, last = leases.get(key, (None,) * 4)
            # A save can be stored though its reply was lost. That turn no longer knows its history.
            if token != s.claim.token or last in s.claim.failed:
                results.append(store.lost(s.claim.session))
                continue
            if s.number > last:
                s.stale = store.stale(s.expected, state)
                if not s.stale:
                    accepted.append(s)
                    store.apply(s.state, state)
                if not s.stale and s.claim.keep:
                    before = heads.get(key) or Head(key, random_id(), *s.claim.names)
                    kept.append((s, before))
                    heads[key] = head = _advance(before, s)
            shared = store.state_of(store.owners(s.claim.session)[:2], state) if s.refresh else None
            results.append(s.stale or Saved(head, shared))
        renewed = {s.claim.key: s.claim.row(me, s.number) for s in accepted}
        db.upsert("cuecard_leases", "key", "holder saves", renewed.values())
        advanced = {head.key: astuple(heads[head.key]) for _, head in kept}
        changing = "title turns updated_at progress messages calls facts"
        db.upsert("cuecard_sessions", "key", changing, advanced.values())
        _append(db, kept)
        _write_state(db, [s.state for s in accepted])
    return results


def _advance(head: Head, s: Save) -> Head:
    now = time.time()
    return replace(
        head,
        title=head.title or s.title.encode(),
        turns=max(head.turns, s.turns),
        created_at=head.created_at or now,
        updated_at=now,
        progress=s.progress,
        messages=head.messages + len(s.messages),
        calls=head.calls + len(s.calls),
        facts=head.facts + len(s.facts),
    )


def _append(db: Database, saves: list[tuple[Save, Head]]) -> None:
    messages = [(h.id, n, body) for s, h in saves for n, body in enumerate(s.messages, h.messages)]
    calls = [(h.id, n, *row) for s, h in saves for n, row in enumerate(s.calls, h.calls)]
    facts = [(h.id, n, *row) for s, h in saves for n, row in enumerate(s.facts, h.facts)]
    db.run_all("INSERT INTO cuecard_messages VALUES {}", messages)
    db.run_all("INSERT INTO cuecard_calls VALUES {}", calls)
    db.run_all("INSERT INTO cuecard_facts VALUES {}", facts)
    parts = {name: part for s, _ in saves for name, part in s.parts.items()}
    for (name,) in db.run_all("SELECT hash FROM cuecard_parts WHERE hash IN ({})", parts):
        del parts[name]
    db.upsert("cuecard_parts", "hash", "", [(name, encode(parts[name])) for name in sorted(parts)])
    uses = sorted([(head.id, name) for s, head in saves for name in s.parts])
    db.upsert("cuecard_uses", "session, part", "", uses)


def save_shared(db: Database, saves: list[Values]) -> list[None]:
    with db.transaction("write"):
        schema.version(db)
        _lock(db, saves)
        _write_state(db, saves)
    return [None] * len(saves)


def _lock(db: Database, touched: list[Values]) -> None:
    """An app's or a user's state has one writer at a time. A session's has its lease."""
    db.lock(map(key_of, {owner for values in touched for owner, _ in store.only_shared(values)}))


def _write_state(db: Database, saves: list[Values]) -> None:
    final = {where: value for changes in saves for where, value in changes.items()}
    rows = [
        (key_of(owner), name, value, owner[0], owner[1] if len(owner) == 2 else "")
        for (owner, name), value in final.items()
    ]
    db.upsert("cuecard_state", "owner, name", "value", [row for row in rows if row[2]])
    db.run_all(_delete_pairs("state", "owner, name"), [row[:2] for row in rows if not row[2]])


def delete(db: Database, which: Filter, limit: int) -> list[bytes]:
    """Delete up to `limit` sessions, and give their keys. A running turn loses its lease."""
    with db.transaction("exclusive"):
        heads = find(db, which, limit)
        keys, ids = [head.key for head in heads], [head.id for head in heads]
        used = set(db.run_all("SELECT part FROM cuecard_uses WHERE session IN ({})", ids))
        for table in ("messages", "calls", "facts", "uses"):
            db.run_all(f"DELETE FROM cuecard_{table} WHERE session IN ({{}})", ids)
        db.run_all("DELETE FROM cuecard_sessions WHERE key IN ({})", keys)
        db.run_all("DELETE FROM cuecard_leases WHERE key IN ({})", keys)
        db.run_all("DELETE FROM cuecard_state WHERE owner IN ({})", keys)
        db.run_all(
            "DELETE FROM cuecard_parts WHERE hash IN ({}) "
            "AND (SELECT 1 FROM cuecard_uses WHERE part = hash LIMIT 1) IS NULL",
            [name for (name,) in used],
        )
        where, values = _where(which)
        if which.until is None:  # also of sessions that have not been saved yet
            db.run(f"DELETE FROM cuecard_leases WHERE {where}", *values)
        if which.forgets_user:
            db.run(f"DELETE FROM cuecard_state WHERE {where}", *values)
    return keys


def scrub(db: Database, requests: list[None]) -> list[None]:
    db.scrub()
    return requests


def find(db: Database, which: Filter, limit: int | None) -> list[Head]:
    where, values = _where(which)
    query = f"SELECT * FROM cuecard_sessions WHERE {where} ORDER BY updated_at DESC, key DESC"
    return [Head(*row) for row in db.run(f"{query} LIMIT ?", *values, _at_most(limit))]


def read_heads(db: Database, keys: Iterable[bytes]) -> dict[bytes, Head]:
    rows = db.run_all("SELECT * FROM cuecard_sessions WHERE key IN ({})", keys)
    return {row[0]: Head(*row) for row in rows}


def read_state(db: Database, owners: Collection[Owner]) -> dict[Owner, dict[str, bytes]]:
    by_key = {key_of(owner): owner for owner in owners}
    held: dict[Owner, dict[str, bytes]] = {}
    query = "SELECT owner, name, value FROM cuecard_state WHERE owner IN ({})"
    for key, name, value in sorted(db.run_all(query, by_key)):
        held.setdefault(by_key[key], {})[name] = value
    return held


def read_messages(db: Database, head: Head, start: int) -> list[bytes]:
    rows = db.run(
        "SELECT body FROM cuecard_messages WHERE session = ? AND position >= ? AND position < ? "
        "ORDER BY position",
        *(head.id, start, head.messages),
    )
    if len(rows) != head.messages - start:
        now = read_heads(db, [head.key]).get(head.key)
        if now is None or now.id != head.id:
            raise store.lost(SessionKey(head.app_name, head.user_id, head.session_id))
        raise Damaged(f"messages of session {head.session_id!r} are missing")
    return [body for (body,) in rows]


def read_all(
    db: Database, table: str, decode: Callable[[bytes], T], sessions: list[SessionKey]
) -> dict[SessionKey, list[T]]:
    """All the messages, calls or facts of several sessions."""
    by_key, found = {key_of(session): session for session in sessions}, defaultdict(list)
    query = f"SELECT key, body FROM cuecard_sessions JOIN cuecard_{table} ON session = id"
    for key, body in db.run_all(query + " WHERE key IN ({}) ORDER BY key, position", by_key):
        found[by_key[key]].append(decode(body))
    return found


def read_facts(db: Database, session: SessionKey, turn: int | None) -> list[Fact]:
    return [decode_fact(body) for (body,) in _of_turn(db, "body", "facts", session, turn, 0, None)]


def read_calls(
    db: Database, session: SessionKey, turn: int | None, offset: int, limit: int | None
) -> list[CallRecord]:
    rows = _of_turn(db, "body, parts", "calls", session, turn, offset, limit)
    calls = [
        (
            decode_call(body),
            [names[at : at + HASH_BYTES] for at in range(0, len(names), HASH_BYTES)],
        )
        for body, names in rows
    ]
    wanted = {name for _, names in calls for name in names}
    query = "SELECT hash, body FROM cuecard_parts WHERE hash IN ({})"
    bodies: dict[bytes, bytes] = dict(db.run_all(query, wanted))
    if any(digest(bodies.get(name, b"")) != name for name in wanted):
        raise Damaged("a part of a prompt is missing or changed")
    decoded: dict[bytes, object] = {}

    def part(name: bytes, kind: type[T]) -> T:
        if not isinstance(found := decoded.get(name), kind):
            found = decoded[name] = msgspec.json.decode(bodies[name], type=kind)
        return found

    records = []
    for call, (rest, late, *sections) in calls:
        prompt = replace(part(rest, Prompt), sections=tuple([part(s, Section) for s in sections]))
        records.append(replace(call, prompt=prompt, late=part(late, str)))
    return records


def _of_turn(
    db: Database,
    columns: str,
    table: str,
    session: SessionKey,
    turn: int | None,
    offset: int,
    limit: int | None,
) -> list[Row]:
    return db.run(
        f"SELECT {columns} FROM cuecard_{table} "
        "WHERE session = (SELECT id FROM cuecard_sessions WHERE key = ?) "
        "AND turn BETWEEN ? AND ? ORDER BY position LIMIT ? OFFSET ?",
        *(key_of(session), _at_most(turn or 0), _at_most(turn), _at_most(limit), _at_most(offset)),
    )


def _at_most(number: int | None) -> int:
    return _ALL if number is None else min(number, _ALL)


def _leases(db: Database, keys: list[bytes], lock: str = "") -> dict[bytes, Row]:
    query = "SELECT key, holder, token, saves FROM cuecard_leases WHERE key IN ({}) ORDER BY key "
    return {row[0]: row for row in db.run_all(query + lock, keys)}


def _delete_pairs(table: str, columns: str) -> str:
    # With the inner SELECT, SQLite uses the index.
    return f"DELETE FROM cuecard_{table} WHERE ({columns}) IN (SELECT * FROM (VALUES {{}}) AS gone)"


def _where(which: Filter) -> tuple[str, list[object]]:
    tests = (
        *("app_name = ?", "user_id = ?", "session_id = ?", "updated_at < ?", "updated_at >= ?"),
        "EXISTS (SELECT 1 FROM cuecard_calls WHERE session = id AND version = ?)",
    )
    given: dict[str, Row] = {t: (v,) for t, v in zip(tests, which, strict=False) if v is not None}
    if None not in which[:3]:  # one session, whatever index the planner would have picked
        given["key = ?"] = (key_of((which.app_name, which.user_id or None, which.session_id)),)
    if which.after:
        given["updated_at <= ? AND (updated_at, key) < (?, ?)"] = which.after[0], *which.after
    return " AND ".join(given) or "1 = 1", [value for row in given.values() for value in row]
