"""Reads the blocks of a script."""

import re

from cuecard.core.files import MAX_FILE_BYTES
from cuecard.script import deployment, keys
from cuecard.script.expressions import Tokens
from cuecard.script.fields import Field, flag_of, is_known, pick, read_fields, repeated, string_of
from cuecard.script.indentation import nest_lines
from cuecard.script.procedures import read_binding, read_procedure
from cuecard.script.source import Mistake, Source, quote
from cuecard.script.tree import TOPIC_KEYWORDS, Action, Declaration, Language, Script, Text, Topic
from cuecard.script.values import TYPES

MAX_LINES = 500_000

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_PASSED_ON = "additional_parameter__"
_EXTERNAL = ("External", "external")
_NAMED = (*TOPIC_KEYWORDS, "connected_subagent", "connection", "modality")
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


def parse(text: str, file: str = "<script>", deploying: bool = False) -> Script:
    """The script, with its syntax errors among `diagnostics`. Any text gives one."""
    source = Source(text, file, deploying)
    script = Script(source)
    if len(source.text) > MAX_FILE_BYTES or source.text.count("\n") > MAX_LINES:
        limit = f"{MAX_LINES:,} lines and {MAX_FILE_BYTES // 2**20} MiB"
        source.error(0, "limit", f"A script is limited to {limit}. Split it into connected agents.")
        return script
    fields = read_fields(source, nest_lines(source).children, _NAMED)
    source.for_org |= any(field.key == "config" for field in fields)
    for field in fields:
        if is_known(keys.SCRIPT, field) and field.key in keys.SCRIPT.read:
            _read_block(script, field)
    deployment.check_blocks(source, fields)
    if not script.start:
        message = "There is no 'start_agent' block. Add one: each turn begins there."
        source.error(0, "missing-key", message)
    return script


def _read_block(script: Script, field: Field) -> None:
    match field.key:
        case "system":
            fields = field.block(keys.SYSTEM)
            script.system = _instructions(fields)
            messages = fields["messages"].block(keys.MESSAGES) if "messages" in fields else {}
            script.welcome = messages["welcome"].text() if "welcome" in messages else None
            script.error = messages["error"].text() if "error" in messages else None
        case "config":
            _read_config(script, field)
        case "language":
            fields = field.block(keys.LANGUAGE)
            deployment.check_language(fields)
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
            field.source.warning(field.at, "needs-org", message)
            field.check(keys.KNOWLEDGE)
            for entry in field.entries():
                script.knowledge[entry.key] = entry.constant((str, bool), "text, True or False")
        case _:
            _read_agent(script, field)


def _read_config(script: Script, config: Field) -> None:
    # Salesforce passes any additional parameter on to its planner.
    entries = config.entries()
    own = [f for f in entries if f.key == keys.RESET or not f.key.startswith(_PASSED_ON)]
    fields = pick(keys.CONFIG, own)
    script.name = string_of(fields, "developer_name") or string_of(fields, "agent_name")
    script.description = string_of(fields, "description") or string_of(fields, "agent_description")
    runtime = fields["runtime"].block(keys.RUNTIME) if "runtime" in fields else {}
    script.resets = flag_of(runtime, "reset_to_initial_node", flag_of(fields, keys.RESET, True))
    if "temperature" in fields:
        script.settings["temperature"] = fields["temperature"].constant((int, float), "a number")
    if "max_tokens" in fields:
        script.settings["max_tokens"] = fields["max_tokens"].constant((int,), "a whole number")


def _read_agent(script: Script, field: Field) -> None:
    source = field.source
    name = field.name or ("start_agent" if field.key == "start_agent" else "")
    if not name:
        source.syntax_error(field.at, f"This needs a name, as in '{field.key} billing:'.")
    elif not field.name:
        source.warning(field.at, "invalid-name", "Give this a name, as in 'start_agent router:'.")
    _check_name(field, name)
    if first := script.topics.get(name) or script.connected.get(name):
        source.error(field.at, "duplicate", f"{repeated(source, name, first.at)} Rename one.")
    elif field.key == "connected_subagent":
        script.connected[name] = _action(field, name, keys.CONNECTED)
    else:
        script.topics[name] = _topic(field, name)
        if field.key == "start_agent" and script.start:
            message = "There is already a 'start_agent'. Make this a 'subagent'."
            source.error(field.at, "duplicate", message)
        elif field.key == "start_agent":
            script.start = name


def _topic(field: Field, name: str) -> Topic:
    fields = field.block(keys.TOPIC)
    topic = Topic(name, field.at, field.key, string_of(fields, "description"), "schema" in fields)
    if "system" in fields:
        topic.system = _instructions(fields["system"].block(keys.TOPIC_SYSTEM))
    for entry in fields["actions"].entries(last_wins=True) if "actions" in fields else ():
        _check_name(entry, entry.key)
        topic.actions[entry.key] = _action(entry, entry.key, keys.ACTION)
    if "before_reasoning" in fields:
        topic.before_reasoning = read_procedure(fields["before_reasoning"])
    if "after_reasoning" in fields:
        topic.after_reasoning = read_procedure(fields["after_reasoning"])
    reasoning = fields["reasoning"].block(keys.REASONING) if "reasoning" in fields else {}
    if "instructions" in reasoning:
        topic.instructions = read_procedure(reasoning["instructions"])
    for entry in reasoning["actions"].entries(last_wins=True) if "actions" in reasoning else ():
        _check_name(entry, entry.key)
        if binding := read_binding(entry):
            topic.tools[entry.key] = binding
    deployment.check_topic(topic, fields)
    return topic


def _instructions(fields: dict[str, Field]) -> Text | None:
    """System text. An empty one counts as none."""
    text = fields["instructions"].text() if "instructions" in fields else Text((), 0)
    return text if any(not isinstance(p, str) or p.strip() for p in text.parts) else None


def _check_name(field: Field, name: str) -> None:
    if not _NAME.fullmatch(name):
        message = f"{quote(name)} cannot be a name. Use up to 64 of a to z, '_' and, later, digits."
        field.source.error(field.at, "invalid-name", message)
    elif field.name or field.key != "start_agent":
        deployment.check_name(field.source, field.at, name)


def _action(field: Field, name: str, known: keys.Keys) -> Action:
    fields = field.block(known)
    if field.source.for_org and "description" not in fields and known is keys.ACTION:
        message = "With no 'description', the org's model has only the name to go by. Add one."
        field.source.warning(field.at, "missing-key", message)
    if "target" in fields:
        deployment.check_target(fields["target"], connected=known is keys.CONNECTED)
    return Action(
        name,
        field.at,
        string_of(fields, "description"),
        string_of(fields, "target"),
        _declarations(fields["inputs"]) if "inputs" in fields else {},
        _declarations(fields["outputs"]) if "outputs" in fields else {},
        flag_of(fields, "require_user_confirmation"),
        fields["target"].tokens().at if "target" in fields else field.at,
    )


def _declarations(block: Field) -> dict[str, Declaration]:
    if not block.line.children and block.key != "variables" and block.tokens().kind == "end":
        message = (
            f"Salesforce rejects '{block.key}' with nothing under it. Fill it, or take it out."
        )
        block.source.rejected(block.at, "invalid-value", message)
    declared = {}
    for field in block.entries():
        is_property = field.key in keys.DECLARATION.read or field.key in keys.DECLARATION.shapes
        if is_property and (field.written or field.tokens().token in ("True", "False")):
            message = f"This '{field.key}' belongs to nothing, and is dropped. Indent it further."
            block.source.warning(field.at, "indentation", message)
        else:
            declared[field.key] = _declaration(field, block.key)
    return declared


def _declaration(field: Field, block: str) -> Declaration:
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
            has_default = tokens.take("=")
            if has_default and tokens.kind == "end":
                field.source.warning(tokens.at, "no-value", "No default follows this '='.")
            elif has_default:
                declared.default = tokens.expression()
        tokens.finish()
    fields = pick(keys.DECLARATION, read_fields(field.source, field.line.children))
    deployment.check_declaration(field, block, declared, fields)
    if fields:
        declared.description = string_of(fields, "description")
        declared.required = flag_of(fields, "is_required")
        declared.optional = "is_required" in fields and not declared.required
        declared.external = "visibility" in fields and fields["visibility"].written in _EXTERNAL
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
