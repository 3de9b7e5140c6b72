"""What a model is told besides its system prompt, as text that can be shown and compared."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cuecard.core.messages import ToolSpec
from cuecard.core.prompts import Prompt, Section, estimate_tokens
from cuecard.core.state import to_json
from cuecard.prompt.literals import located

_ALTERNATIVES = ("anyOf", "oneOf", "allOf")


class TopicPrompt(Struct, frozen=True):
    """The first prompt of one topic in one phase."""

    prompt: Prompt
    tools: tuple[ToolSpec, ...] = ()  # the withheld ones too
    unsent: tuple[Section, ...] = ()  # what shapes the topic's calls, but is not in this one

    def contents(self) -> list[Section]:
        prompt = self.prompt
        tools = [
            tool_section(spec, " (withheld)" * (spec.name not in prompt.tools))
            for spec in self.tools
        ]
        about = *schema_sections(prompt), *model_sections(prompt)
        return [*prompt.sections, *tools, *about, *self.unsent]


def contents(prompt: Prompt) -> list[Section]:
    """All of it: the sections, then the tools, the answer's schema, the model and its settings."""
    return [
        *map(located, prompt.sections),
        *map(tool_section, prompt.specs),
        *schema_sections(prompt),
        *model_sections(prompt),
    ]


def tool_section(spec: ToolSpec, remark: str = "") -> Section:
    """Each line about a parameter begins with the tool's name, so it can be read alone."""
    own = located(Section("tool", spec.source, spec.description))
    first, *parameters = _schema_lines(spec.parameters, spec.name, is_root=True)
    lines = [f"{spec.name}{remark}: {spec.description}".removesuffix(": ")]
    lines += [first] * (first != spec.name) + parameters
    text = "\n".join(lines)
    below = (getattr(spec.source, "line", 0),) * (text.count("\n") + 1 - len(own.lines))
    if own.lines and getattr(own.source, "file", "") == getattr(spec.source, "file", ""):
        return Section("tool", spec.source, text, lines=own.lines + below)
    return replace(own, source=spec.source, text=text, lines=())


def schema_sections(prompt: Prompt) -> list[Section]:
    if prompt.output_schema is None:
        return []
    text = "\n".join(_schema_lines(prompt.output_schema, "answer"))
    return [Section("output_schema", prompt.source, text)]


def model_sections(prompt: Prompt) -> list[Section]:
    settings = "\n".join([f"{name}: {inline(value)}" for name, value in prompt.settings.items()])
    texts = {"model": prompt.model, "settings": settings}
    return [Section(name, prompt.source, text) for name, text in texts.items() if text]


def tokens_of(spec: ToolSpec) -> int:
    """Of the JSON that a provider is sent."""
    return estimate_tokens(spec.name + spec.description + to_json(spec.parameters).decode())


def inline(value: Any) -> str:
    """JSON on one line."""
    return msgspec.json.format(to_json(value), indent=0).decode()


def _schema_lines(
    schema: Any, path: str, *, required: bool = False, is_root: bool = False
) -> Iterator[str]:
    """`path (type, other keywords): description` for a schema, and then for each inside it."""
    rest = dict(schema) if isinstance(schema, dict) else {"schema": schema}

    def take(key: str, kind: type) -> Any:
        return rest.pop(key) if isinstance(rest.get(key), kind) else kind()

    description, kind = take("description", str), take("type", str)
    properties, needed = take("properties", dict), take("required", list)
    if unknown := [name for name in needed if not (isinstance(name, str) and name in properties)]:
        rest["required"] = unknown
    inner = [(f"{path}.{name}", value, name in needed) for name, value in properties.items()]
    if rest.get("items") and isinstance(rest["items"], dict):
        inner.append((f"{path}[]", rest.pop("items"), False))
    for key in _ALTERNATIVES:
        if any(word in inline(rest.get(key)) for word in ('"description"', '"properties"')):
            inner += [(f"{path}.{key}[{n}]", one, False) for n, one in enumerate(take(key, list))]
    inner += [(f"{path}.$defs.{name}", one, False) for name, one in take("$defs", dict).items()]

    facts = ["" if is_root and kind == "object" else kind, "required" * required]
    facts += [f"{key}: {inline(value)}" for key, value in sorted(rest.items())]
    about = ", ".join(filter(None, facts))
    yield path + f" ({about})" * bool(about) + f": {description}" * bool(description)
    for name, value, is_required in inner:
        yield from _schema_lines(value, name, required=is_required)
