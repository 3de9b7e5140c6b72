"""The prompt text that stands in for tools where a chat template drops them.

Asked which tool to call, a tiny model does little better than chance. It does well at continuing
a list of messages and their topics, so each tool's description is shown as one such message.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from cuecard.core.messages import ToolSpec

FOLLOW_UP = "follow-up"
# They teach the pattern, and give a message that suits no tool somewhere else to go.
EXAMPLES = (
    ("Thanks, please continue.", FOLLOW_UP),
    ("Who composed this symphony?", "music"),
    ("Can you explain that?", FOLLOW_UP),
    ("My roses have black spots", "garden"),
    ("Yes.", FOLLOW_UP),
    ("I need help with a lease", "law"),
)
MAX_MESSAGE_CHARACTERS = 400
_FILLER = {"get", "set", "go", "to", "transfer", "switch", "back", "ask", "lookup", "mode", "topic"}


def label_of(name: str) -> str:
    """A tool's name as a topic: `go_to_billing` is `billing`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name.replace("return_to_", ""))
    return " ".join(word for word in map(str.lower, words) if word not in _FILLER) or f"{name}()"


def labelled(tools: Sequence[ToolSpec]) -> dict[str, ToolSpec]:
    """Tools that would share a label, such as `get_volume` and `set_volume`, keep their names."""
    labels = [label_of(tool.name) for tool in tools]
    counts = Counter(labels)
    return {
        label if counts[label] == 1 else f"{tool.name}()": tool
        for label, tool in zip(labels, tools, strict=True)
    }


def question(message: str) -> str:
    line, half = " ".join(message.split()), MAX_MESSAGE_CHARACTERS // 2
    if len(line) > MAX_MESSAGE_CHARACTERS:
        line = f"{line[:half]} ... {line[-half:]}"
    return f'Message: "{line}"\nTopic:'


def topics(tools: Sequence[ToolSpec], seen: Iterable[tuple[str, str]] = ()) -> str:
    """Messages with their topics. `seen` adds some from the conversation."""
    described = [(tool.description or label, label) for label, tool in labelled(tools).items()]
    pairs = [*EXAMPLES, *seen, *described]
    return "\n\n".join(f"{question(message)} {label}" for message, label in pairs)


def signatures(tools: Sequence[ToolSpec]) -> str:
    lines = []
    for tool in tools:
        if not tool.routes:
            parameters = tool.parameters.get("properties", {})
            lines.append(f"{tool.name}({', '.join(parameters)}): {tool.description}".rstrip(": "))
            lines += [
                f"  {name}: {schema['description']}"
                for name, schema in parameters.items()
                if isinstance(schema, dict) and "description" in schema
            ]
    return "\n".join(["Tools:", *lines]) if lines else ""


def answer_format(schema: dict[str, Any]) -> str:
    return f"Answer with JSON that fits this schema: {msgspec.json.encode(schema).decode()}"
