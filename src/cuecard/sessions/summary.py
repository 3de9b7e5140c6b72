"""Adds up what stored sessions record, for each version of a prompt."""

import math
from collections.abc import Sequence
from functools import lru_cache

from cuecard.core.facts import Ending, Fact
from cuecard.core.prices import cost_of
from cuecard.core.prompts import CallRecord
from cuecard.sessions.base import VersionSummary


class Totals:
    def __init__(self, since: float | None, until: float | None) -> None:
        self._since, self._until = since or -math.inf, until or math.inf
        self._versions: dict[tuple[str, str], VersionSummary] = {}
        self._cost_of = lru_cache(100_000)(cost_of)  # call by call: some prices rise with the size

    def add_session(self, app_name: str, records: Sequence[CallRecord | Fact]) -> None:
        turns: dict[str, dict[int, bool]] = {}  # for each version, whether each turn failed
        for record in records:
            if not isinstance(record, CallRecord | Ending):
                continue
            if not self._since <= record.time < self._until:
                continue
            fresh = VersionSummary(app_name, record.version, record.time, record.time)
            total = self._versions.setdefault((app_name, record.version), fresh)
            total.first_used = min(total.first_used, record.time)
            total.last_used = max(total.last_used, record.time)
            failed = turns.setdefault(record.version, {})
            if isinstance(record, Ending):
                failed[record.turn] = failed.get(record.turn) or record.status == "failed"
            else:
                # The first release stored no version and no ending: its last call tells.
                failed[record.turn] = bool(record.error and not record.version)
                self._add_call(total, record)
        for version, failed in turns.items():
            total = self._versions[app_name, version]
            total.sessions += 1
            total.turns += len(failed)
            total.errors += sum(failed.values())

    def _add_call(self, total: VersionSummary, call: CallRecord) -> None:
        total.calls += 1
        total.usage += call.usage
        if total.cost is not None and (call.usage.input or call.usage.output):
            cost = self._cost_of(call.model, call.usage)
            total.cost = None if cost is None else total.cost + cost

    def versions(self) -> list[VersionSummary]:
        return sorted(self._versions.values(), key=lambda total: total.first_used, reverse=True)
