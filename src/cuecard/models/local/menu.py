"""The prompt text that stands in for tools where a chat template drops them.

SmolLM2-1.7B writes a call well in the format that it was trained on, but in that format it cannot
tell which tool a message needs, or whether it needs one. It does well at continuing a list of
messages and their topics, so the choice is put to it as such a list.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from cuecard.core.messages import ToolSpec
from cuecard.core.prompts import SEPARATOR

OPENING, CLOSING = "<tool_call>", "</tool_call>"
FOLLOW_UP, OTHER = "follow-up", "other"
MAX_MESSAGE_CHARACTERS = 400
_FILLER = {"get", "set", "go", "to", "transfer", "switch", "back", "ask", "lookup", "mode", "topic"}


def describe(tools: Sequence[ToolSpec]) -> str:
    """All the words that the steps of a call may read. They are taken out for the answer."""
    routes, actions = split(tools)
    parts = [topics(described(routes))] if routes else []
    if actions:
        parts += [topics(described(actions), or_other=True), functions([*actions.values()])]
    return SEPARATOR.join(parts)


def split(tools: Sequence[ToolSpec]) -> tuple[dict[str, ToolSpec], dict[str, ToolSpec]]:
    """The tools that hand over the conversation, and the rest, each by its label."""
    routes = [tool for tool in tools if tool.routes]
    return labelled(routes), labelled([tool for tool in tools if not tool.routes])


def label_of(name: str) -> str:
    """A tool's name as a topic: `go_to_billing` is `billing`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name.replace("return_to_", ""))
    return " ".join(word for word in map(str.lower, words) if word not in _FILLER) or f"{name}()"


def labelled(tools: Sequence[ToolSpec]) -> dict[str, ToolSpec]:
    """Tools that would share a label, such as `get_volume` and `set_volume`, keep their names."""
    labels = [label_of(tool.name) for tool in tools]
    counts = Counter([*labels, OTHER])
    return {
        label if counts[label] == 1 else f"{tool.name}()": tool
        for label, tool in zip(labels, tools, strict=True)
    }


def described(tools: Mapping[str, ToolSpec]) -> dict[str, str]:
    return {label: tool.description or label for label, tool in tools.items()}


def topics(descriptions: Mapping[str, str], *, or_other: bool = False) -> str:
    """The topics, and then each description as a message that has its topic."""
    # In one order, agents that route among themselves have one list, which the engine reads once.
    known = {label: _one_line(text) for label, text in sorted(descriptions.items())}
    listed = known | {FOLLOW_UP: "no topic of its own"}
    first, last = [("Can you explain that?", FOLLOW_UP)], []
    if or_other:
        listed[OTHER] = "anything else"
        first, last = [("Who composed this symphony?", OTHER)], [("My roses have spots", OTHER)]
    pairs = [
        ("Thanks, please continue.", FOLLOW_UP),
        *first,
        *((text, label) for label, text in known.items()),
        *last,
        ("Yes.", FOLLOW_UP),
    ]
    heading = ["Each message has one of these topics."]
    heading += [f"- {label}: {text}" for label, text in listed.items()]
    return "\n".join(heading) + "".join(f"{question(text)} {label}" for text, label in pairs)


def question(message: str) -> str:
    """What continues a list of topics."""
    return f'\n\nMessage: "{_one_line(message)}"\nTopic:'


def _one_line(text: str) -> str:
    line, half = " ".join(text.split()), MAX_MESSAGE_CHARACTERS // 2
    return line if len(line) <= MAX_MESSAGE_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


def functions(tools: Sequence[ToolSpec]) -> str:
    """The tags and the JSON are those on SmolLM2's model card."""
    listed = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    ]
    return (
        f"You can call these functions:\n<tools>{_json(listed)}</tools>\n"
        f'Reply in this format:\n{OPENING}[{{"name": "...", "arguments": {{...}}}}]{CLOSING}'
    )


def answer_format(schema: dict[str, Any]) -> str:
    return f"Answer with JSON that fits this schema: {_json(schema)}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
