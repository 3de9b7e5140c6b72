"""Binds a script's actions to functions, tools, canned outputs or mocks."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from cuecard.core.errors import ConfigError, ToolError, did_you_mean
from cuecard.core.functions import settle
from cuecard.core.state import to_json, to_text
from cuecard.script.compiled import ActionTool
from cuecard.script.evaluator import ScriptError
from cuecard.script.mocks import Shape, samples
from cuecard.script.source import Source
from cuecard.script.tree import Action
from cuecard.script.values import convert, decoded, split_type
from cuecard.tools.base import Arguments, Tool, ToolContext
from cuecard.tools.function import tool

Outputs = dict[str, Any]
Implementation = Callable[[Arguments, ToolContext], Awaitable[Any]]


class _Mock(NamedTuple):
    outputs: Outputs


def bind(
    action: Action, source: Source, given: Mapping[str, Any], mock: Shape | None
) -> ActionTool:
    """A tool that takes an action's inputs and gives its outputs, each of its declared type.

    With `mock`, an action that nothing serves gives samples of those shapes.
    """
    where, names = source.where(action.at), action.names

    async def unbound(arguments: Arguments, context: ToolContext) -> Any:
        for name in names:
            if served := await context.find_tool(name):
                return await _of_tool(served)(arguments, context)
        if mock is None:
            raise ScriptError(
                f"{where}: nothing is bound to the action '{action.name}' ({names[0]})."
                f"{did_you_mean(action.name, given)} Give a function or canned outputs of that "
                "name with --actions FILE or load_agent(path, actions=...), or try the script "
                "with --mock-actions."
            )
        context.notice("mock_action", f"{where}: '{action.name}' gave mock outputs.")
        return _Mock({"mock": True} | samples(action, mock))

    implementation: Implementation = unbound
    if key := next((name for name in names if name in given), None):
        try:
            implementation = _implementation(action, given[key])
        except ConfigError as error:
            source.error(action.at, "signature", f"'{key}' cannot serve this action: {error}")

    async def run(arguments: Arguments, context: ToolContext) -> Outputs:
        result = await implementation(arguments, context)
        if isinstance(result, _Mock):
            return result.outputs
        return outputs_of(action, where, result, context)

    return ActionTool(
        action=action,
        name=action.name,
        description=action.description,
        run=run,
        confirm="user" if action.confirm else False,
        read_only=_is_harmless(given[key]) if key else mock is not None,
        source=where,
    )


def outputs_of(action: Action, where: object, result: Any, context: ToolContext) -> Outputs:
    """What an implementation returned, as the action's outputs."""
    try:
        outputs = _outputs(action, result)
    except (TypeError, ValueError) as error:
        raise ScriptError(f"{where}: '{action.name}' ran, but {error}.") from None
    if action.outputs and result and not outputs:
        declared = ", ".join(action.outputs)
        context.notice("no_outputs", f"{where}: '{action.name}' gave none of: {declared}.")
    return outputs


def plain_name(name: str) -> str:
    """An input such as "Input:email" as a parameter that Python and every provider accept."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _is_harmless(given: Any) -> bool:
    return given.read_only if isinstance(given, Tool) else not callable(given)


def _implementation(action: Action, given: Any) -> Implementation:
    if isinstance(given, Tool):
        return _of_tool(given)
    if callable(given):
        return _of_function(action, given)
    if not isinstance(given, Mapping):
        raise ConfigError("it is not a function, a Tool or a mapping of outputs.")

    async def canned(arguments: Arguments, context: ToolContext) -> Outputs:
        return dict(given)

    return canned


def _of_tool(served: Tool) -> Implementation:
    async def call(arguments: Arguments, context: ToolContext) -> Any:
        if served.when and not await settle(served.when(context)):
            raise ToolError(f"'{served.name}' is not available now.")
        present = {name: value for name, value in arguments.items() if value is not None}
        return await context.call_tool(served, _parsed(served, present))

    return call


def _of_function(action: Action, function: Callable[..., Any]) -> Implementation:
    """A function takes the inputs that it names. One with no value gets its default, or None."""
    wrapped = tool(function, name=action.name)
    named, needed = wrapped.parameters["properties"], wrapped.parameters.get("required", ())
    inputs = {spelling: name for name in action.inputs for spelling in (plain_name(name), name)}
    for name in needed:
        if name not in inputs:
            hint = did_you_mean(name, inputs)
            raise ConfigError(f"'{name}' at {wrapped.source} is not one of its inputs.{hint}")
    parameters = inspect.signature(function).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    async def call(arguments: Arguments, context: ToolContext) -> Any:
        values = {name: arguments.get(inputs.get(name, name)) for name in named}
        own = {name: value for name, value in values.items() if name in needed or value is not None}
        rest = {plain_name(name): value for name, value in arguments.items() if takes_any}
        return await wrapped.run(rest | _parsed(wrapped, own), context)

    return call


def _parsed(served: Tool, arguments: Arguments) -> Arguments:
    try:
        return served.parse(to_text(arguments))
    except ValueError as error:
        raise ToolError(f"'{served.name}' was not run, since an input is wrong: {error}") from None


def _is_text(action: Action, parsed: Outputs) -> bool:
    """Whether text that parses as an object is the value of the only output, and no mapping."""
    kinds = [split_type(output.type)[0] for output in action.outputs.values()]
    return kinds in (["string"], ["object"]) and parsed.keys().isdisjoint(action.outputs)


def _outputs(action: Action, result: Any) -> Outputs:
    """Only what is declared, if anything is: the rest was never meant for the script or a model."""
    value = msgspec.json.decode(to_json(result))
    if value is None:
        return {}
    outputs = decoded(value)  # an MCP tool answers in text
    if not isinstance(outputs, dict) or (isinstance(value, str) and _is_text(action, outputs)):
        if len(action.outputs) > 1:
            raise ValueError(f"gave one value. Return a mapping of: {', '.join(action.outputs)}")
        outputs = {next(iter(action.outputs), "result"): value}
    if not action.outputs:
        return outputs
    converted = {}
    for name, declared in action.outputs.items():
        try:
            if name in outputs:
                converted[name] = convert(declared.type, outputs[name])
        except ValueError as error:
            raise ValueError(f"its output '{name}' is wrong: {error}") from None
    return converted
