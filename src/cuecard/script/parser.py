"""Reads the blocks of a script."""

import re

from cuecard.core.files import MAX_FILE_BYTES
from cuecard.script.expressions import Tokens
from cuecard.script.fields import Field, Keys, flag_of, read_fields, repeated, string_of
from cuecard.script.indentation import nest_lines
from cuecard.script.procedures import read_binding, read_procedure
from cuecard.script.source import Mistake, Source, quote
from cuecard.script.tree import TOPIC_KEYWORDS, Action, Declaration, Language, Script, Text, Topic
from cuecard.script.values import TYPES

MAX_LINES = 500_000

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_NAMED = (*TOPIC_KEYWORDS, "connected_subagent", "connection", "modality")
_RESET = "additional_parameter__reset_to_initial_node"
_PREAMBLE = "strip_salesforce_instructions"  # Cuecard adds no preamble to strip
# Salesforce declares many a plain value as an `object` with one of these as its real type.
_LIGHTNING_TYPES = {
    f"lightning__{name}Type": plain
    for plain, names in {
        "string": "text richText multilineText recordId url",
        "number": "number double currency",
        "integer": "integer long",
        "boolean": "boolean",
        "date": "date",
        "datetime": "dateTime dateTimeString",
    }.items()
    for name in names.split()
}

_SCRIPT = Keys(
    "system config language variables knowledge start_agent topic subagent connected_subagent",
    ignored="connection connections modality access context model_config",
)
_SYSTEM = Keys("instructions messages", quiet=_PREAMBLE, ignored="recommended_prompts")
_MESSAGES = Keys("welcome error")
_CONFIG = Keys(
    f"developer_name agent_name description agent_description runtime {_RESET} "
    "temperature max_tokens",
    quiet="agent_label agent_type agent_id agent_version agent_template default_agent_user debug "
    "enable_enhanced_event_logs",
    ignored="company role planner_type outbound_flow user_locale file_upload",
    strict=False,
)
_RUNTIME = Keys(
    "reset_to_initial_node", ignored="streaming thought_chunks citation groundedness", strict=False
)
_LANGUAGE = Keys("default_locale additional_locales all_additional_locales adaptive", strict=False)
_TOPIC = Keys(
    "description system actions before_reasoning reasoning after_reasoning",
    quiet="label",
    ignored="model_config schema parameters skills on_init on_exit",
)
_TOPIC_SYSTEM = Keys("instructions", quiet=_PREAMBLE)
_REASONING = Keys("instructions actions")
_ACTION = Keys(
    "description target inputs outputs require_user_confirmation",
    quiet="label source include_in_progress_indicator progress_indicator_message",
    strict=False,
)
_CONNECTED = Keys(
    "description target inputs delegate_escalation",
    quiet="label loading_text",
    ignored="after_response",
    strict=False,
)
_DECLARATION = Keys(
    "description is_required filter_from_agent is_used_by_planner complex_data_type_name",
    quiet="label source visibility is_displayable is_user_input schema developer_name",
    strict=False,
)


def parse(text: str, file: str = "<script>") -> Script:
    """The script, with its syntax errors among `diagnostics`. Any text gives one."""
    source = Source(text, file)
    script = Script(source)
    if len(source.text) > MAX_FILE_BYTES or source.text.count("\n") > MAX_LINES:
        limit = f"{MAX_LINES:,} lines and {MAX_FILE_BYTES // 2**20} MiB"
        source.syntax_error(0, f"A script is limited to {limit}. Split it into connected agents.")
        return script
    for field in read_fields(source, nest_lines(source).children, _NAMED):
        if _SCRIPT.reads(field):
            _read_block(script, field)
    if not script.start:
        source.error(0, "There is no 'start_agent' block. Add one: each turn begins there.")
    return script


def _read_block(script: Script, field: Field) -> None:
    match field.key:
        case "system":
            fields = field.block(_SYSTEM)
            script.system = _instructions(fields)
            messages = fields["messages"].block(_MESSAGES) if "messages" in fields else {}
            script.welcome = messages["welcome"].text() if "welcome" in messages else None
            script.error = messages["error"].text() if "error" in messages else None
        case "config":
            _read_config(script, field)
        case "language":
            fields = field.block(_LANGUAGE)
            script.language = Language(
                field.at,
                string_of(fields, "default_locale"),
                tuple(string_of(fields, "additional_locales").replace(",", " ").split()),
                flag_of(fields, "all_additional_locales") or flag_of(fields, "adaptive"),
            )
        case "variables":
            script.variables = _declarations(field)
        case "knowledge":
            message = "Searching 'knowledge' needs Salesforce. Only its values can be read."
            field.source.warning(field.at, message)
            for entry in field.entries():
                script.knowledge[entry.key] = entry.constant((str, bool), "text, True or False")
        case _:
            _read_agent(script, field)


def _read_config(script: Script, config: Field) -> None:
    # Salesforce passes any additional parameter on to its planner.
    fields = _CONFIG.pick(
        field
        for field in config.entries()
        if field.key == _RESET or not field.key.startswith("additional_parameter__")
    )
    script.name = string_of(fields, "developer_name") or string_of(fields, "agent_name")
    script.description = string_of(fields, "description") or string_of(fields, "agent_description")
    runtime = fields["runtime"].block(_RUNTIME) if "runtime" in fields else {}
    script.resets = flag_of(runtime, "reset_to_initial_node", flag_of(fields, _RESET, True))
    if "temperature" in fields:
        script.settings["temperature"] = fields["temperature"].constant((int, float), "a number")
    if "max_tokens" in fields:
        script.settings["max_tokens"] = fields["max_tokens"].constant((int,), "a whole number")


def _read_agent(script: Script, field: Field) -> None:
    source = field.source
    name = field.name or ("start_agent" if field.key == "start_agent" else "")
    if not name:
        source.syntax_error(field.at, f"This needs a name, as in '{field.key} billing:'.")
    _check_name(field, name)
    if first := script.topics.get(name) or script.connected.get(name):
        source.error(field.at, repeated(source, name, first.at))
    elif field.key == "connected_subagent":
        script.connected[name] = _action(field, name, _CONNECTED)
    else:
        script.topics[name] = _topic(field, name)
        if field.key == "start_agent" and script.start:
            source.error(field.at, "There is already a 'start_agent'. Make this a 'subagent'.")
        elif field.key == "start_agent":
            script.start = name


def _topic(field: Field, name: str) -> Topic:
    fields = field.block(_TOPIC)
    topic = Topic(name, field.at, field.key, string_of(fields, "description"))
    if "system" in fields:
        topic.system = _instructions(fields["system"].block(_TOPIC_SYSTEM))
    for entry in fields["actions"].entries() if "actions" in fields else ():
        _check_name(entry, entry.key)
        topic.actions[entry.key] = _action(entry, entry.key, _ACTION)
    if "before_reasoning" in fields:
        topic.before_reasoning = read_procedure(fields["before_reasoning"])
    if "after_reasoning" in fields:
        topic.after_reasoning = read_procedure(fields["after_reasoning"])
    reasoning = fields["reasoning"].block(_REASONING) if "reasoning" in fields else {}
    if "instructions" in reasoning:
        topic.instructions = read_procedure(reasoning["instructions"])
    for entry in reasoning["actions"].entries() if "actions" in reasoning else ():
        _check_name(entry, entry.key)
        if binding := read_binding(entry):
            topic.tools[entry.key] = binding
    return topic


def _instructions(fields: dict[str, Field]) -> Text | None:
    """System text. An empty one counts as none."""
    text = fields["instructions"].text() if "instructions" in fields else Text((), 0)
    return text if any(not isinstance(p, str) or p.strip() for p in text.parts) else None


def _check_name(field: Field, name: str) -> None:
    if not _NAME.fullmatch(name):
        message = f"{quote(name)} cannot be a name. Use up to 64 of a to z, '_' and, later, digits."
        field.source.error(field.at, message)


def _action(field: Field, name: str, keys: Keys) -> Action:
    fields = field.block(keys)
    flag_of(fields, "delegate_escalation")  # only checked: one host takes every escalation
    return Action(
        name,
        field.at,
        string_of(fields, "description"),
        string_of(fields, "target"),
        _declarations(fields["inputs"]) if "inputs" in fields else {},
        _declarations(fields["outputs"]) if "outputs" in fields else {},
        flag_of(fields, "require_user_confirmation"),
    )


def _declarations(block: Field) -> dict[str, Declaration]:
    return {field.key: _declaration(field) for field in block.entries()}


def _declaration(field: Field) -> Declaration:
    declared = Declaration(field.key, field.at)
    with field.source:
        tokens = field.tokens()
        if tokens.kind == "reference":  # an input that is tied to a variable
            declared.default = tokens.expression()
        else:
            if tokens.take("mutable"):
                declared.modifier = "mutable"
            elif tokens.take("linked"):
                declared.modifier = "linked"
            elif tokens.token not in TYPES:
                declared.modifier = "mutable"  # a mistake follows; writes need not add to it
            declared.type = _type(field.source, tokens)
            declared.default = tokens.expression() if tokens.take("=") else None
        tokens.finish()
    if field.line.children:
        fields = _DECLARATION.pick(read_fields(field.source, field.line.children))
        declared.description = string_of(fields, "description")
        declared.required = flag_of(fields, "is_required")
        declared.hidden = flag_of(fields, "filter_from_agent")
        declared.hidden |= not flag_of(fields, "is_used_by_planner", True)
        if plain := _LIGHTNING_TYPES.get(string_of(fields, "complex_data_type_name")):
            declared.type = declared.type.replace("object", plain)
    return declared


def _type(source: Source, tokens: Tokens, in_list: bool = False) -> str:
    at, name = tokens.at, tokens.name("a type such as string")
    if name not in TYPES:
        hint = source.suggest(name, [*TYPES, "mutable", "linked"])
        hint = hint or " Use string, number, boolean, object or list[string]."
        raise Mistake(at, f"{quote(name)} is not a type.{hint}")
    if name == "list" and not in_list and tokens.take("["):
        name = f"list[{_type(source, tokens, in_list=True)}]"
        tokens.expect("]")
    return name
