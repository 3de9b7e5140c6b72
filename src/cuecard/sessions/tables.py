"""The transactions of the SQL store, written once for SQLite and PostgreSQL.

A call's prompt is kept as parts, each under its hash, so that calls and sessions share them: the
prompt without its sections (tools, schema and settings), the late message, and each section. A
part is deleted with the last session that uses it.

Rows are written in the order of their keys, so that two servers seldom deadlock.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import astuple, replace

from cuecard.core.errors import SessionError
from cuecard.core.facts import Fact
from cuecard.core.messages import Message
from cuecard.core.prompts import CallRecord, Prompt, Section
from cuecard.sessions import schema, store
from cuecard.sessions.base import HASH_BYTES, SessionInfo, SessionKey, digest, key_of
from cuecard.sessions.database import Damaged, Database, MissingRow, Row, spread
from cuecard.sessions.store import Filter, Owner, Values

T = TypeVar("T")
Part = Prompt | Section | str
Parts = dict[bytes, Part]  # by hash
Held = dict[Owner, dict[str, bytes]]  # state, by its owner and then its key
decode_message: Callable[[bytes], Message] = msgspec.json.Decoder(Message).decode
decode_fact: Callable[[bytes], Fact] = msgspec.json.Decoder(Fact).decode
decode_call = msgspec.json.Decoder(CallRecord).decode  # without its prompt and late message
_NO_PROMPT = Prompt(())
LARGE_PART = 32_000  # bytes; worth a round trip to ask whether another session has stored it
_HEADS = "SELECT * FROM cuecard_sessions WHERE key IN ({})"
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
    is_waiting: bool = False  # it found the session taken, so only asks whether it still is

    @property
    def names(self) -> tuple[str, str, str]:
        return self.session.app_name, self.session.user_id or "", self.session.session_id


class Save(Struct):
    """All that a save writes. A lease has one writer, so only shared state has to be read first."""

    claim: Claim
    number: int  # from 1 in each turn, so that one repeated after a lost reply is stored once
    earlier: int  # the number of the last that the turn knows to be stored
    last: bool  # the lease ends with it
    head: Head | None  # as it leaves the session, if that is kept
    messages: list[bytes]
    calls: list[Row]  # as `encode_call` gives them
    parts: Parts  # those that the session is not known to use already
    facts: list[tuple[int, bytes]]  # with their turns
    state: Values
    expected: Values
    refresh: bool
    in_doubt: bool = False  # it was tried before, so its lease is read first

    @property
    def lease(self) -> Row:
        return self.claim.key, self.claim.token, self.earlier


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
    hopeful = [c for c in claims if not c.is_waiting]
    with db.transaction("write"):
        me = db.holder()
        rows = sorted([(c.key, me, c.token, 0, *c.names) for c in claims])
        db.upsert("cuecard_leases", "key", "", rows)
        keys, columns = [c.key for c in claims], f"key, token, holder, ({schema.APPLIED})"
        leases = db.send_all(f"SELECT {columns} FROM cuecard_leases WHERE key IN ({{}})", keys)
        sessions = db.send_all(_HEADS, [c.key for c in hopeful])
        state = ask_state(db, {owner for c in hopeful for owner in store.owners(c.session)})
    ours, won, others = {c.token for c in claims}, set(), []
    for key, token, holder, applied in leases:
        schema.checked(db, applied)  # a newer release may have migrated the store meanwhile
        if token in ours and holder == me:
            won.add(token)
        else:
            others.append((key, token, holder))
    has_freed = bool(others) and _free_abandoned(db, others, ours)
    for c in claims:
        c.is_waiting = c.token not in won
    if has_freed or not won <= {c.token for c in hopeful}:
        return claim(db, claims)
    heads, held = _by_key(sessions), state()
    return [
        None if c.is_waiting else (heads.get(c.key), store.state_of(store.owners(c.session), held))
        for c in claims
    ]


def _free_abandoned(db: Database, leases: list[Row], ours: set[int]) -> bool:
    """Those of the dead, and of `ours` on a connection that was lost.

    This connection's are left over, since turns queue up within a process before they get here.
    """
    with db.transaction("write"):
        me = db.holder()
        gone = {h for h in {holder for *_, holder in leases} if h == me or not db.is_alive(h)}
        left = sorted([(k, token, h) for k, token, h in leases if h in gone or token in ours])
        db.send_all(f"DELETE FROM cuecard_leases WHERE {_among(db, 'key, token, holder')}", left)
    return bool(left)


def release(db: Database, claims: list[Claim]) -> list[None]:
    with db.transaction("write"):
        pairs = sorted([(c.key, c.token) for c in claims])
        db.send_all(f"DELETE FROM cuecard_leases WHERE {_among(db, 'key, token')}", pairs)
    return [None] * len(claims)


def save(db: Database, saves: list[Save]) -> list[dict[str, bytes] | SessionError | None]:
    """Store, in order, each save that still has its lease and finds the state as it expects.

    Gives each its error or, if it asked, the shared state.
    """
    try:
        return _save(db, saves)
    except MissingRow:  # a lease is lost. They are all in doubt now, so this finds out whose.
        return _save(db, saves)


def _save(db: Database, saves: list[Save]) -> list[dict[str, bytes] | SessionError | None]:
    errors: list[SessionError | None] = []
    accepted = []
    with db.transaction("write"):
        touched = [store.only_shared(values) for s in saves for values in (s.state, s.expected)]
        db.lock({key_of(owner) for values in touched for owner, _ in values})
        query = "SELECT key, token, saves FROM cuecard_leases WHERE key IN ({}) ORDER BY key "
        found = db.send_all(
            query + db.FOR_UPDATE, sorted({s.claim.key for s in saves if s.in_doubt})
        )
        held = ask_state(db, {owner for s in saves for owner, _ in s.expected})()
        leases = set(found)
        for s in saves:
            if s.in_doubt and s.lease not in leases:
                errors.append(None if _was_stored(db, s, leases) else store.lost(s.claim.session))
                continue
            errors.append(stale := store.stale(s.expected, held))
            s.in_doubt = True
            if not stale:
                accepted.append(s)
                store.apply(s.state, held)
        _renew(db, accepted)
        _append(db, [(s, s.head) for s in accepted if s.head])
        _write_state(db, [s.state for s in accepted])
        readers = [s.claim.session for s in saves if s.refresh]
        shared = ask_state(db, {owner for key in readers for owner in store.owners(key)[:2]})
    held = shared()
    return [
        error or (store.state_of(store.owners(s.claim.session)[:2], held) if s.refresh else None)
        for s, error in zip(saves, errors, strict=True)
    ]


def _was_stored(db: Database, s: Save, leases: set[Row]) -> bool:
    """Once its lease has ended, a save is known by the times in its last call or in its head."""
    key = s.claim.key
    if (key, s.claim.token, s.number) in leases:
        db.send("UPDATE cuecard_leases SET holder = ? WHERE key = ?", db.holder(), key)
        return True
    if s.head and s.calls:
        query = "SELECT body FROM cuecard_calls WHERE session = ? AND position = ?"
        return db.run(query, s.head.id, s.head.calls - 1) == [(s.calls[-1][1],)]
    return s.head is not None and read_heads(db, [key]).get(key) == s.head


def _renew(db: Database, saves: list[Save]) -> None:
    """Fail unless each lease is as its turn left it. Then number the save, or end the lease."""
    where = f"WHERE {_among(db, 'key, token, saves')}"
    ending = sorted([s.lease for s in saves if s.last])
    for sql, values, rows in spread(f"DELETE FROM cuecard_leases {where}", ending):
        db.change(sql, *values, rows=rows)
    by_step = defaultdict(list)
    for s in saves:
        if not s.last:
            by_step[s.number - s.earlier].append(s.lease)
    update = f"UPDATE cuecard_leases SET holder = ?, saves = saves + ? {where}"
    for step, leases in by_step.items():
        for sql, values, rows in spread(update, sorted(leases)):
            db.change(sql, db.holder(), step, *values, rows=rows)


def _append(db: Database, saves: list[tuple[Save, Head]]) -> None:
    distinct = {name: part for s, _ in saves for name, part in s.parts.items()}
    parts = {name: encode(part) for name, part in distinct.items()}
    large = [name for name, body in parts.items() if len(body) > LARGE_PART]
    for (name,) in db.send_all("SELECT hash FROM cuecard_parts WHERE hash IN ({})", large):
        del parts[name]
    changing = "title turns updated_at progress messages calls facts"
    db.upsert("cuecard_sessions", "key", changing, [astuple(head) for _, head in saves])
    messages, calls, facts, uses = [], [], [], []
    for s, h in saves:
        messages += [(h.id, n, m) for n, m in enumerate(s.messages, h.messages - len(s.messages))]
        calls += [(h.id, n, *row) for n, row in enumerate(s.calls, h.calls - len(s.calls))]
        facts += [(h.id, n, *row) for n, row in enumerate(s.facts, h.facts - len(s.facts))]
        uses += [(h.id, name) for name in s.parts]
    db.send_all("INSERT INTO cuecard_messages VALUES {}", messages)
    db.send_all("INSERT INTO cuecard_calls VALUES {}", calls)
    db.send_all("INSERT INTO cuecard_facts VALUES {}", facts)
    db.upsert("cuecard_parts", "hash", "", sorted(parts.items()))
    db.upsert("cuecard_uses", "session, part", "", sorted(uses))


def _write_state(db: Database, saves: list[Values]) -> None:
    final = {where: value for changes in saves for where, value in changes.items()}
    rows = [
        (key_of(owner), name, value, owner[0], owner[1] if len(owner) == 2 else "")
        for (owner, name), value in final.items()
    ]
    db.upsert("cuecard_state", "owner, name", "value", [row for row in rows if row[2]])
    removed = [row[:2] for row in rows if not row[2]]
    db.send_all(f"DELETE FROM cuecard_state WHERE {_among(db, 'owner, name')}", removed)


def delete(db: Database, which: Filter, limit: int) -> list[bytes]:
    """Delete up to `limit` sessions, and give their keys. A running turn loses its lease."""
    with db.transaction("exclusive"):
        heads = find(db, which, limit)
        keys, ids = [head.key for head in heads], [head.id for head in heads]
        used = set(db.send_all("SELECT part FROM cuecard_uses WHERE session IN ({})", ids))
        for table in ("messages", "calls", "facts", "uses"):
            db.send_all(f"DELETE FROM cuecard_{table} WHERE session IN ({{}})", ids)
        db.send_all("DELETE FROM cuecard_sessions WHERE key IN ({})", keys)
        db.send_all("DELETE FROM cuecard_leases WHERE key IN ({})", keys)
        db.send_all("DELETE FROM cuecard_state WHERE owner IN ({})", keys)
        db.send_all(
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
    return _by_key(db.send_all(_HEADS, keys))


def _by_key(heads: Iterable[Row]) -> dict[bytes, Head]:
    return {row[0]: Head(*row) for row in heads}


def ask_state(db: Database, owners: Collection[Owner]) -> Callable[[], Held]:
    """Send the query, and give a function that waits for its answer."""
    by_key = {key_of(owner): owner for owner in owners}
    rows = db.send_all("SELECT owner, name, value FROM cuecard_state WHERE owner IN ({})", by_key)

    def answer() -> Held:
        held: Held = {}
        for key, name, value in sorted(rows):
            held.setdefault(by_key[key], {})[name] = value
        return held

    return answer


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
    for key, body in db.send_all(query + " WHERE key IN ({}) ORDER BY key, position", by_key):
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
    bodies: dict[bytes, bytes] = dict(db.send_all(query, wanted))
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


def _among(db: Database, columns: str) -> str:
    return f"({columns}) IN ({db.ROWS})"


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
