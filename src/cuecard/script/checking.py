"""Runs every check on a script: of its names, against Salesforce's tools, and of its paths."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from cuecard.core.errors import did_you_mean
from cuecard.core.files import place, read_text
from cuecard.script.checker import check_script
from cuecard.script.findings import report_findings
from cuecard.script.org import as_deployed
from cuecard.script.parser import parse
from cuecard.script.project import Project
from cuecard.script.tree import Script, Set, Text, references

_WORTH_CACHING = 1000  # characters. Below it the advice is silent, so it need not be imported.


def check(text: str, file: str = "<script>", project: Project | None = None) -> Script:
    """The script, with all of its errors and warnings among `diagnostics`."""
    script = parse(text, file, deploying=project is not None)
    check_script(script)
    if project:
        project.compare(script)
    if script.source.runs:
        as_deployed(script)
        report_findings(script)
        for system in filter(None, [script.system, *[t.system for t in script.topics.values()]]):
            _advise_on_cache(script, system)
    return script


def check_bound(scripts: Sequence[Script], given: Mapping[str, Any]) -> None:
    """Warns of each name among the given actions that serves none of the scripts' own."""
    owners = [
        (s, a) for s in scripts for topic in s.topics.values() for a in topic.actions.values()
    ]
    known = {name for _, action in owners for name in action.names}
    unbound = {n: (s, a) for s, a in owners if given.keys().isdisjoint(a.names) for n in a.names}
    for key in [key for key in given if key not in known]:
        hint = did_you_mean(key, unbound)
        # A Python file may hold functions that are no actions.
        if scripts and (hint or "://" in key or not callable(given[key])):
            meant = (owner for name, owner in unbound.items() if f"'{name}'" in hint)
            script, action = next(meant, (scripts[0], None))
            message = f"The given actions have '{key}', but no action has that name or target."
            script.source.warning(action.at if action else 0, "unknown-action", message + hint)
    for script, action in owners:
        canned = next((given[name] for name in action.names if name in given), None)
        for key in canned if action.outputs and isinstance(canned, Mapping) else ():
            if key not in action.outputs:
                message = f"The given outputs have '{key}', which '{action.name}' does not declare."
                hint = did_you_mean(str(key), action.outputs)
                script.source.warning(action.at, "unknown-action", message + hint)


def _advise_on_cache(script: Script, system: Text) -> None:
    """A value in the system text, which leads every request, ends what the provider can cache."""
    if not system.placeholders or system.end - system.at < _WORTH_CACHING:
        return
    from cuecard.core.prompts import Insert, Section
    from cuecard.runtime.cache_advice import advise_template

    source, text, inserts = script.source, "", []
    for part in system.parts:
        if not isinstance(part, str):
            inserts.append(
                Insert(len(text), len(text + part.text), part.text, source.where(part.at))
            )
        text += part if isinstance(part, str) else part.text
    steps = [step for topic in script.topics.values() for step in topic.statements()]
    assigned = {str(step.variable) for step in steps if isinstance(step, Set)}
    by_name = {part.text: part for part in reversed(system.placeholders)}
    changing = [n for n, p in by_name.items() if assigned & set(map(str, references(p.value)))]
    section = Section("instruction", source.where(system.at), text, inserts=tuple(inserts))
    for advice in advise_template(section, changing):
        message = f"{advice.problem} Move that line to 'reasoning.instructions'."
        source.warning(by_name.get(advice.name, system).at, "cache", message)


def check_file(path: str | os.PathLike[str], project: Project | None = None) -> Script:
    """As part of the SFDX project that deploys it, if one does. That may be given, to save time."""
    path = os.path.expanduser(path)
    project = project or Project.around(path)
    deployed = project and project.deploys(path)
    return check(read_text(path), place(path), project if deployed else None)
