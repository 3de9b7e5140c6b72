"""What Salesforce demands of a script's declarations, and Cuecard does not need to run it."""

import re
from collections.abc import Collection
from difflib import get_close_matches

from cuecard.script.fields import Field
from cuecard.script.keys import NOT_IN
from cuecard.script.source import Source, quote
from cuecard.script.tree import Declaration, Topic
from cuecard.script.values import TYPES

SCHEMES = str.split("""
    flow apex prompt api apexRest auraEnabled cdpMlPrediction createCatalogItemRequest
    decisionTableAction executeIntegrationProcedure expressionSet externalConnector
    externalService generatePromptResponse integrationProcedureAction mcpTool platformMcpTool
    namedQuery placeholder quickAction retriever runExpressionSet serviceCatalog slack
    standardInvocableAction
""")
AGENT_TYPES = str.split("""
    AgentforceServiceAgent AgentforceEmployeeAgent EinsteinSDR SalesEinsteinCoach ServicePlanner
    BankingServiceAgent AppDevAgent CustomAgent LightningAppBuilder SalesCanvasAgent ScaleAgent
    ThirdPartyA2AAgent
""")
LOCALES = str.split("""
    af ar bg bn bs ca cs da de el en_AU en_GB en_US es es_MX et fa fi fr fr_CA gu hi hr hu hy in
    is it iw ja kk kn ko lt lv mi mk ml mr ms nl_BE nl_NL no pa pl pt_BR pt_PT ro ru sk sr sv ta
    te th tl tr uk ur vi zh_CN zh_TW
""")
SOURCES = ("MessagingSession", "MessagingEndUser", "VoiceCall")

_FIELDS = ("Id", "MessagingEndUserId", "EndUserLanguage", "ChannelType", "ContactId")
_API_NAME = re.compile(r"[A-Za-z](?:_?[A-Za-z0-9])*+")
_NAMESPACED = re.compile(rf"{_API_NAME.pattern}(?:__(?:_?[A-Za-z0-9])*+)?")
_CLASSIFIER = "model://sfdc_ai__DefaultEinsteinHyperClassifier"


def check_blocks(source: Source, blocks: list[Field]) -> None:
    """The rules for `config`, and those between it and other blocks."""
    by_key = {block.key: block for block in blocks}
    for block in [block for block in blocks if block.key in ("connection", "modality")]:
        _check_channel(block)
    if "config" not in by_key:
        source.missing(0, "Salesforce needs a 'config' block with a 'developer_name'. Add one.")
        return
    at = by_key["config"].at
    config, access, system = [_inside(by_key.get(key)) for key in ("config", "access", "system")]
    names = [config[key] for key in ("developer_name", "agent_name") if key in config]
    if not names:
        source.missing(at, "Salesforce needs a 'developer_name' here. Add one.")
    elif len(names) > 1:
        message = "Salesforce takes 'developer_name' or 'agent_name', and rejects both together."
        source.rejected(names[1].at, "duplicate", message)
    else:
        check_name(source, names[0].tokens().at, names[0].written, _API_NAME)
    kind = config["agent_type"].written if "agent_type" in config else ""
    if kind:
        _check_choice(config["agent_type"], kind, AGENT_TYPES, "agent type")
    user = access.get("default_agent_user") or config.get("default_agent_user")
    if kind.lower() == "agentforceserviceagent" and not (user and user.written.strip()):
        source.missing(at, "A service agent needs a 'default_agent_user' under 'access'. Add one.")
    if kind.lower() == "agentforceemployeeagent":
        misplaced = [access.get("sharing_policy"), access.get("verified_customer_record_access")]
    else:
        no_user = user if user and user.tokens().token == "None" else None
        misplaced = [system.get("recommended_prompts"), no_user]
    for field in filter(None, misplaced):
        message = f"Salesforce rejects this '{field.key}' for this 'agent_type'."
        source.rejected(field.at, "invalid-value", message)


def check_language(fields: dict[str, Field]) -> None:
    for field in filter(None, map(fields.get, ["default_locale", "additional_locales"])):
        for locale in field.written.replace(",", " ").split():
            if locale not in LOCALES:
                hint = field.source.suggest(locale, LOCALES)
                message = f"Salesforce has no locale {quote(locale)}.{hint}"
                field.source.rejected(field.tokens().at, "invalid-value", message)


def check_name(source: Source, at: int, name: str, pattern: re.Pattern[str] = _NAMESPACED) -> None:
    if not pattern.fullmatch(name):
        rule = "Start with a letter, and put only single '_' between letters and digits."
        source.rejected(at, "invalid-name", f"Salesforce rejects the name {quote(name)}. {rule}")


def check_topic(topic: Topic, fields: dict[str, Field]) -> None:
    model = _inside(fields.get("model_config")).get("model")
    if not (model and model.written == _CLASSIFIER):
        return
    hooks = [fields[key].at for key in ("before_reasoning", "after_reasoning") if key in fields]
    for at in [*hooks, *[tool.at for tool in topic.tools.values() if not tool.to]]:
        message = "With the HyperClassifier model, Salesforce allows only transitions. Move this."
        model.source.rejected(at, "unsupported", message)


def check_target(field: Field, connected: bool) -> None:
    source, at = field.source, field.tokens().at
    scheme, _, name = field.written.partition("://")
    known = ["agent", "agentforce"] if connected else SCHEMES
    if not name or re.match(r"[^/?#]*[ <>^|\\]", name):  # it must parse as a URL
        message = f'Salesforce needs a target such as "{known[0]}://Name".'
        source.rejected(at, "invalid-target", message)
    elif scheme.lower() not in map(str.lower, known):
        hint = source.suggest(scheme, known) or f" Use {known[0]}:// or {known[1]}://."
        source.rejected(at, "invalid-target", f"Salesforce has no {quote(scheme + '://')}.{hint}")
    elif scheme == "placeholder":
        message = "In the org this action does nothing. Give it a real target before you deploy."
        source.warning(at, "invalid-target", message)
    elif connected:
        check_name(source, at, name, _API_NAME)


def check_declaration(
    field: Field, block: str, declared: Declaration, fields: dict[str, Field]
) -> None:
    """`declared` has the type as it is written, before a Lightning type takes its place."""
    source, name = field.source, declared.name
    for key in fields.keys() & NOT_IN[block].split() if fields else ():
        source.rejected(fields[key].at, "unknown-key", f"Salesforce has no '{key}' in '{block}'.")
    if name in TYPES and source.text[field.at] != '"':
        message = f"Salesforce keeps '{name}' for a type. Rename it, or put it in double quotes."
        source.rejected(field.at, "invalid-name", message)
    if declared.type == "list":
        message = "Salesforce needs the type of the items, as in list[string]."
        source.rejected(field.tokens().at, "unsupported", message)
    if block == "variables":
        _check_variable(field, declared, fields.get("source"))
        return
    described = fields.get("complex_data_type_name")
    if declared.type not in ("object", "list[object]"):
        if described:
            message = f"Salesforce expects this only on an object, and '{name}' is {declared.type}."
            source.warning(described.at, "object-type", message)
    elif source.for_org and not (described or "schema" in fields or declared.default):
        message = f"The org cannot tell what {quote(name)} holds. Add 'complex_data_type_name'."
        source.warning(field.at, "object-type", message)


def _check_variable(field: Field, variable: Declaration, origin: Field | None) -> None:
    source, at = field.source, field.tokens().at
    if variable.name.isidentifier():
        check_name(source, field.at, variable.name, _API_NAME)
    if variable.type.removeprefix("list[").rstrip("]") in ("integer", "long", "time"):
        message = f"Salesforce has no variables of type {variable.type}. Use number or string."
        source.rejected(at, "unsupported", message)
    if variable.modifier != "linked":
        if origin:
            message = "Only a linked variable has a 'source'. Declare this one 'linked'."
            source.rejected(origin.at, "invalid-value", message)
        return
    if variable.default or variable.type.startswith(("list", "object")):
        message = "Salesforce rejects a linked variable that has a default, or is a list or object."
        source.rejected(at, "unsupported", message)
    if not origin:
        source.missing(field.at, "Salesforce needs a 'source' for a linked variable. Add one.")
        return
    tokens = origin.tokens()
    at, namespace = tokens.at, tokens.token[1:].partition(".")[0]
    is_reference = tokens.kind == "reference" and tokens.advance() and tokens.token == ""
    if not is_reference or namespace not in SOURCES or origin.line.children:
        hint = source.suggest(namespace, SOURCES) if is_reference else ""
        message = f"Salesforce takes a 'source' in @{', @'.join(SOURCES)}.{hint}"
        source.rejected(at, "invalid-value", message)
    elif (name := origin.tokens().token.partition(".")[2]) not in _FIELDS:
        # The org has many more fields, so only a near miss is worth a word.
        for meant in get_close_matches(name[:100], _FIELDS, 1, cutoff=0.85):
            source.warning(at, "invalid-value", f"Did you mean @{namespace}.{meant}?")


def _check_channel(block: Field) -> None:
    source, fields = block.source, _inside(block)
    if not block.name or (block.key == "modality" and block.name != "voice"):
        example = "modality voice" if block.key == "modality" else "connection messaging"
        source.rejected(block.at, "invalid-name", f"Salesforce expects a name, as in '{example}:'.")
    if block.name == "messaging" and not block.line.children:
        source.missing(block.at, "Salesforce needs settings here, such as 'escalation_message'.")
    if len(fields.keys() & {"outbound_route_type", "outbound_route_name"}) == 1:
        source.missing(block.at, "Give both 'outbound_route_type' and 'outbound_route_name'.")
    for given in fields["inputs"].fields() if "inputs" in fields else ():
        tokens = given.tokens()
        _ = tokens.take("mutable") or tokens.take("linked")
        if tokens.token not in ("string", "number", "boolean"):
            message = "A connection's input is a string, a number or a boolean."
            source.rejected(tokens.at, "invalid-value", message)
    if route := fields.get("outbound_route_type"):
        _check_choice(route, route.written, ["OmniChannelFlow"], "route type")


def _check_choice(field: Field, value: str, known: Collection[str], what: str) -> None:
    if value not in known:
        message = f"Salesforce has no {what} {quote(value)}.{field.source.suggest(value, known)}"
        field.source.rejected(field.tokens().at, "invalid-value", message)


def _inside(block: Field | None) -> dict[str, Field]:
    """The fields of a block, with nothing reported about them."""
    if block is None:
        return {}
    return {field.key: field for field in block.fields()}
