"""The keys of an agent file. None of them is an address or a key of a provider."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cuecard.context.mcp.config import ServerEntry
from cuecard.core.prompts import Placement
from cuecard.models.base import ModelSettings


def _doc(description: str) -> Meta:
    return Meta(description=description)


class _Keys(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Instruction(_Keys):
    """A preset with text in its instruction slot, or exactly the text of `replace`."""

    preset: Annotated[str, _doc("A built-in preset, such as minimal, or an MCP prompt.")] = ""
    append: Annotated[str, _doc("Text with {placeholders}, or file.py:function.")] = ""
    replace: Annotated[str | None, _doc("The whole prompt, sent as it is.")] = None


class ToolEntry(_Keys):
    """A function as a tool, with options."""

    function: Annotated[str, _doc("file.py:function")]
    name: str | None = None
    description: str | None = None
    when: Annotated[str | None, _doc("file.py:function; hides the tool while false.")] = None
    confirm: Annotated[bool | Literal["user", "operator"] | None, _doc("Who must approve.")] = None
    preview: Annotated[str | None, _doc("file.py:function; shown when asking.")] = None
    timeout: Annotated[float, Meta(gt=0, description="Seconds.")] | None = None
    sequential: Annotated[bool | None, _doc("Never runs beside another call.")] = None
    paths: Annotated[tuple[str, ...] | None, _doc("The parameters that name files.")] = None
    read_only: Annotated[bool | None, _doc("It changes nothing.")] = None


class VariableEntry(_Keys):
    """A state key with a type and a default."""

    type: Literal["string", "integer", "number", "boolean", "list", "object", "any"] = "any"
    default: Any = None


class AgentFile(_Keys):
    """A Cuecard agent. Paths are relative to this file."""

    name: Annotated[str, _doc("By default, the file's name without its ending.")] = ""
    instruction: Annotated[
        str | Instruction | None,
        _doc("Text with {placeholders}, @file, file.py:function, or a mapping."),
    ] = None
    description: Annotated[str, _doc("Tells other agents when to hand over to this one.")] = ""
    model: Annotated[str | None, _doc("PROVIDER:NAME, or local.")] = None
    tools: Annotated[
        str | list[str | ToolEntry], _doc("Each file.py:function, or an agent file to delegate to.")
    ] = []
    sub_agents: Annotated[list["str | AgentFile"], _doc("Each an agent, or an agent file.")] = []
    prompt_manager: Annotated[str | None, _doc("file.py:name; overrides instruction.")] = None
    prompt_server: Annotated[
        str | ServerEntry | None,
        _doc("An MCP server for presets: a URL, a command or an entry."),
    ] = None
    memory: Annotated[str | None, _doc("file.py:function; fills the memory slot.")] = None
    planning: Annotated[bool, _doc("Plan first, and keep the plan up to date.")] = False
    staged: Annotated[bool, _doc("Reason, execute, review, then respond.")] = False
    skills: Annotated[str | list[str], _doc("Folders of skills.")] = []
    rules: Annotated[str | list[str], _doc("Rule files and folders.")] = []
    mcp_servers: Annotated[
        str | dict[str, str | ServerEntry] | None,
        _doc("The usual mcpServers mapping, or a JSON file with one."),
    ] = None
    guidance: Annotated[
        str | list[str], _doc("What differs between sessions or changes in one. Like instruction.")
    ] = []
    placement: Annotated[Placement | None, _doc("The message that guidance is sent in.")] = None
    template: Annotated[bool, _doc("False sends braces in this agent's text as they are.")] = True
    extensions: Annotated[str | list[str], _doc("Each file.py:name of an Extension.")] = []
    deps_type: Annotated[str | None, _doc("file.py:Name; what --deps is read as.")] = None
    state_type: Annotated[str | None, _doc("file.py:Name; its fields are state keys.")] = None
    check_input: Annotated[str | None, _doc("file.py:function; sees each message first.")] = None
    variables: Annotated[dict[str, VariableEntry], _doc("State keys with types and defaults.")] = {}
    settings: ModelSettings | None = None
    fallback_model: Annotated[str | None, _doc("Takes over in an outage.")] = None
    output_type: Annotated[str | dict[str, Any] | None, _doc("file.py:Name, or a JSON Schema.")] = (
        None
    )
    before_reasoning: Annotated[str | None, _doc("file.py:function; runs on entry.")] = None
    check_answer: Annotated[str | None, _doc("file.py:function; sees the answer first.")] = None
    after_reasoning: Annotated[str | None, _doc("file.py:function; runs after it.")] = None
    auto_transfer: Annotated[bool, _doc("Offer transfers to children, parent and siblings.")] = True
    entry: Annotated[str | None, _doc("A sub-agent to pass straight to.")] = None
    sticky: Annotated[bool, _doc("False sends the next turn to the root.")] = True
    welcome: Annotated[str | None, _doc("A greeting, or file.py:function.")] = None
    error_message: Annotated[str | None, _doc("Shown when a turn fails.")] = None
