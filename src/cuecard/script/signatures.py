"""Reads the inputs and outputs of a Flow, an invocable Apex class or a prompt template."""

import re
from collections.abc import Callable
from typing import NamedTuple

_FLOW_TYPES = {
    **dict.fromkeys(["String", "Picklist", "Multipicklist"], "string"),
    **dict.fromkeys(["Number", "Currency"], "number"),
    "Boolean": "boolean",
    "Date": "date",
    "DateTime": "datetime",
}
_APEX_TYPES = {
    **dict.fromkeys(["string", "id"], "string"),
    **dict.fromkeys(["integer", "long", "double", "decimal"], "number"),
    **{name: name for name in ("boolean", "date", "datetime", "time")},
}
_NOT_CODE = re.compile(r"//[^\n]*+|/\*[\s\S]*?(?:\*/|\Z)|'(?:[^'\\\n]|\\.)*+'?")
_MODIFIERS = r"(?:@\w++\s*+(?:\([^)]*+\))?\s*+|(?:public|global|static|final|transient)\s++)*+"
_TYPE = r"[\w.]++(?:\s*+<[\w.<>,\s]*>|\s*+\[\s*+])?"
_METHOD = re.compile(
    rf"@InvocableMethod\s*+(?:\([^)]*+\))?\s*+{_MODIFIERS}({_TYPE})\s*+\w++\s*+"
    rf"\(\s*+(?:final\s++)?(?:({_TYPE})\s*+(\w++))?",
    re.IGNORECASE,
)
_FIELD = re.compile(
    rf"@InvocableVariable\s*+(\([^)]*+\))?\s*+{_MODIFIERS}({_TYPE})\s*+(\w++)", re.IGNORECASE
)
_CLASS_OR_BRACE = re.compile(r"\bclass\s++(\w++)([^{};]*+)\{|[{}]", re.IGNORECASE)
_LIST = re.compile(r"list<(.*)>|(.*)\[]", re.IGNORECASE)


class Parameter(NamedTuple):
    type: str  # as a script would declare it
    required: bool = False


Parameters = dict[str, Parameter] | None  # None where they cannot be told


class Signature(NamedTuple):
    inputs: Parameters = None
    outputs: Parameters = None
    problem: str = ""  # why no agent can call it at all


def of_flow(text: str) -> Signature:
    from xml.etree.ElementTree import fromstring

    flow = fromstring(text)
    if flow.findtext("{*}processType") == "Flow":
        return Signature(problem="is a screen flow, and an agent calls only autolaunched ones")
    sides: dict[str, dict[str, Parameter]] = {"isInput": {}, "isOutput": {}}
    for variable in flow.iterfind("{*}variables"):
        kind = _FLOW_TYPES.get(variable.findtext("{*}dataType", ""), "object")
        kind = f"list[{kind}]" if variable.findtext("{*}isCollection") == "true" else kind
        for side, found in sides.items():
            if variable.findtext("{*}" + side) == "true":
                found[variable.findtext("{*}name", "")] = Parameter(kind)
    return Signature(sides["isInput"], sides["isOutput"])


def of_prompt(text: str) -> Signature:
    from xml.etree.ElementTree import fromstring

    inputs = {}
    for version in fromstring(text).findall("{*}templateVersions")[-1:]:
        for each in version.iterfind("{*}inputs"):
            required = each.findtext("{*}required") == "true"
            inputs[each.findtext("{*}referenceName", "")] = Parameter("object", required)
    # Every template also takes these, and gives `promptResponse`.
    options = ("citationMode", "outputLanguage", "isPreviewOnly", "modelName")
    return Signature(inputs | dict.fromkeys(options, Parameter("object")))


def of_apex(text: str, read_class: Callable[[str], str | None]) -> Signature:
    """`read_class` gives the text of another class of the project."""
    code = _NOT_CODE.sub(" ", text)
    if not (method := _METHOD.search(code)):
        return Signature(problem="has no @InvocableMethod")

    def parameters(written: str | None, name: str) -> Parameters:
        if not written or written.lower() == "void":
            return {}
        item = _item_of(written) or ""  # the method takes and gives a list, with an item a call
        if _item_of(item) or item.lower() in _APEX_TYPES:
            return {name: Parameter(_script_type(item))}
        outer, _, inner = item.rpartition(".")
        fields = None if outer else _classes(code).get(inner.lower())
        if fields is None and (other := read_class(outer or inner)):
            fields = _classes(_NOT_CODE.sub(" ", other)).get(inner.lower())
        return fields or None

    return Signature(parameters(method[2], method[3]), parameters(method[1], "output"))


def _classes(code: str) -> dict[str, dict[str, Parameter]]:
    """The invocable variables of each class, but for those that may inherit more."""
    classes: dict[str, dict[str, Parameter]] = {}
    inside: list[dict[str, Parameter]] = [{}]
    position = 0
    for mark in _CLASS_OR_BRACE.finditer(code):
        for field in _FIELD.finditer(code, position, mark.start()):
            required = re.search(r"required\s*=\s*true", field[1] or "", re.IGNORECASE)
            inside[-1][field[3]] = Parameter(_script_type(field[2]), bool(required))
        position = mark.end()
        if mark[0] == "}":
            inside = inside[:-1] or [{}]
        else:
            inside.append({})
            if mark[1] and "extends" not in mark[2].lower().split():
                classes[mark[1].lower()] = inside[-1]
    return classes


def _item_of(written: str) -> str | None:
    found = _LIST.fullmatch("".join(written.split()))
    return found and (found[1] or found[2])


def _script_type(written: str) -> str:
    item = _item_of(written)
    plain = _APEX_TYPES.get((item or written).lower(), "object")
    return f"list[{plain}]" if item else plain
