"""Turns the entries of `reasoning.actions` into the tools that a model is offered."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import msgspec

from cuecard.core.state import to_text
from cuecard.prompt.config import ReadonlyContext
from cuecard.script.actions import plain_name
from cuecard.script.compiled import BindingTool
from cuecard.script.interpreter import Interpreter, Reader, Scope, variables_of
from cuecard.script.tree import Binding, Call, Declaration
from cuecard.script.values import convert, schema_of
from cuecard.tools.base import Arguments, Delegate, ToolContext, ToolDeniedError

_UTILS = {
    "setVariables": "Save what the user has said. Leave out what they have not.",
    "escalate": "Hand the conversation to a human.",
    "end_session": "End the conversation.",
}
_decode = msgspec.json.Decoder(Arguments).decode


def tool_for(scope: Scope, binding: Binding) -> BindingTool:
    script, call = scope.script, binding.call
    target = binding.to or call.target
    routes = target.namespace not in ("actions", "utils")
    declared: Mapping[str, Declaration] = {}
    if target.namespace == "utils":
        description = _UTILS[target.name]
        declared = variables_of(script, call) if target.name == "setVariables" else {}
    elif target.namespace in ("actions", "connected_subagent"):
        callee = (script.connected if routes else scope.topic.actions)[target.name]
        description, declared = callee.description, {} if binding.to else callee.inputs
    else:
        description = script.topics[target.name].description
    asked = _asked_of_the_model(call, declared)

    async def run(arguments: Arguments, context: ToolContext) -> str:
        interpreter = Interpreter(scope, context)
        # A delegation's callback runs before the next model call, and nothing may overtake it.
        if waiting := interpreter.notes["returning"].get(scope.topic.name):
            raise ToolDeniedError(f"Not run. Read the result of '{waiting}' first, then try again.")
        given = {asked[name].name: value for name, value in arguments.items() if name in asked}
        result = await _perform(interpreter, binding, interpreter.inputs(call, declared) | given)
        if declared and (ignored := arguments.keys() - asked.keys()):
            result += f"\nIgnored, as not yours to give: {', '.join(sorted(ignored))}."
        return result

    def available(context: ReadonlyContext) -> bool:
        reader = Reader(script, context)
        return all(reader.value(guard.test) for guard in binding.guards)

    return BindingTool(
        action=scope.topic.actions[target.name] if target.namespace == "actions" else None,
        name=binding.name,
        description=binding.description or description,
        parameters=_parameters(asked),
        parse=partial(_parse, asked),
        run=run,
        when=available if binding.guards else None,
        sequential=True,  # the next call's guard and inputs may read what this one sets
        timeout=inf,  # each action has its own, which leaves out the wait for a confirmation
        target=scope.agent_name(target) if routes else None,
        delegates=routes and not binding.to,
        source=script.source.where(binding.at),
    )


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


async def _perform(interpreter: Interpreter, binding: Binding, inputs: Arguments) -> str:
    """Does what the tool stands for, then its callback. Gives what the model is told."""
    scope, context, target = interpreter.scope, interpreter.context, binding.call.target
    result = "Done."
    if target.namespace == "actions":
        action = replace(scope.actions[target.name], name=binding.name)
        interpreter.outputs = await context.call_tool(action, inputs)
        context.reach(scope.branch(action.action))
        declared = scope.topic.actions[target.name].outputs
        hidden = {name for name, output in declared.items() if output.hidden}
        if shown := {k: v for k, v in interpreter.outputs.items() if k not in hidden}:
            result = to_text(shown)
    elif target.namespace != "utils":
        context.outcome = Delegate(scope.agent_name(target), to_text(inputs or None))
        if binding.call.then:
            interpreter.notes["returning"][scope.topic.name] = binding.name
        return result
    elif binding.to:
        context.transfer(name := scope.agent_name(binding.to))
        result = f"Transferred to {name}."
    elif target.name == "setVariables":
        for name, value in inputs.items():
            interpreter.assign(name, value, binding.at)
        result = f"Saved: {', '.join(inputs) or 'nothing'}."
    elif target.name == "escalate":
        context.escalate()
        result = "A human was asked to take over."
    else:
        context.end_session()
    await interpreter.run(binding.call.then)
    return result


def _asked_of_the_model(call: Call, declared: Mapping[str, Declaration]) -> dict[str, Declaration]:
    """Inputs marked `...`, and required ones that nothing else gives, by their model's name."""
    asked: dict[str, Declaration] = {}
    for name, each in declared.items():
        given = call.arguments.get(name)
        if given.value is None if given else each.required and each.default is None:
            asked[unused(plain_name(name), asked)] = each
    return asked


def _parameters(asked: Mapping[str, Declaration]) -> dict[str, Any]:
    properties = {
        name: schema_of(each.type) | ({"description": each.description} if each.description else {})
        for name, each in asked.items()
    }
    required = [name for name, each in asked.items() if each.required]
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


def _parse(asked: Mapping[str, Declaration], text: str) -> Arguments:
    arguments = {name: value for name, value in _decode(text).items() if value is not None}
    if missing := [n for n, each in asked.items() if each.required and arguments.get(n, "") == ""]:
        raise ValueError(f"Required, but missing: {', '.join(missing)}. Ask the user if need be.")
    for name in asked.keys() & arguments.keys():
        try:
            arguments[name] = convert(asked[name].type, arguments[name])
        except ValueError as error:
            raise ValueError(f"For '{name}', {error}.") from None
    return arguments
