"""Checks a snapshot of version 1 on what it covered. What only Cuecard has changed since passes."""

import json
import re
from contextlib import suppress

from cuecard.core.messages import ToolSpec
from cuecard.prompt.contents import TopicPrompt, inline

_DERIVED = ("[tools]\n", "[sub_agents]\n")  # Cuecard's own sentences about the tools on offer
_TAKES = re.compile(r"^(\S+ takes )(\{.*)$", re.MULTILINE)
# Such as "Returns:", which version 1 left out of a tool's description.
_DOCSTRING_SECTION = re.compile(r"\n+(?:[A-Z][\w ]*(?::|\n-{3,})|:\w)")


def in_version_1(topic: TopicPrompt, kept: str) -> str:
    """`kept` if it still holds, or else the text that version 1 would write now."""
    old = _blocks(kept)
    blocks = [f"[{section.name}]\n{section.text}\n" for section in topic.prompt.sections]
    pairs = zip(blocks, topic.prompt.sections, strict=True)
    movable = {one for block, s in pairs if s.moves != "never" for one in _blocks(block)}
    for tool in topic.tools:
        name = tool.name + " (withheld)" * (tool.name not in topic.prompt.tools)
        short = _tool(tool, name, _DOCSTRING_SECTION.split(tool.description)[0])
        blocks.append(short if _blocks(short)[0] in old else _tool(tool, name, tool.description))
    blocks += [
        f"[{s.name}]\n{s.text}\n" for s in topic.unsent if s.name in ("conditional", "guard")
    ]
    now = re.sub("\r\n?", "\n", "\n".join(blocks))
    # It had movable sections among the fixed ones, so only the order within each kind counts.
    before, after = (sorted(one, key=movable.__contains__) for one in (old, _blocks(now)))
    return kept if before == after else now


def _tool(tool: ToolSpec, name: str, description: str) -> str:
    takes = f"\n{tool.name} takes {inline(tool.parameters)}"
    text = f"{name}: {description}".rstrip() + takes * bool(tool.parameters.get("properties"))
    return f"[tool]\n{text}\n"


def _blocks(text: str) -> list[str]:
    blocks = re.split(r"\n(?=\[\w+\]\n)", _TAKES.sub(_with_sorted_keys, text))
    return [block for block in blocks if not block.startswith(_DERIVED)]


def _with_sorted_keys(line: re.Match[str]) -> str:
    with suppress(ValueError, RecursionError):
        return line[1] + json.dumps(json.loads(line[2]), sort_keys=True)
    return line[0]
