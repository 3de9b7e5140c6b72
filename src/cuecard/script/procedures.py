"""Reads statements, and the tools of `reasoning.actions`."""

import re

from cuecard.script.expressions import Tokens
from cuecard.script.fields import Field, Keys, finish, read_fields, repeated, string_of
from cuecard.script.indentation import Line
from cuecard.script.source import Mistake, Source, quote
from cuecard.script.templates import read_template
from cuecard.script.tree import (
    Argument,
    Binding,
    Call,
    Collect,
    Condition,
    Constant,
    If,
    Set,
    Statement,
    Transition,
)

ELSE = Constant(True)

_PROPERTY = re.compile(r"(?!else\b)\w++\s*+:")
_TOOL = Keys("description", quiet="label")
_COLLECT = Keys("message")
_WORDS = ("set", "run", "if", "else", "transition", "collect", "with", "available")
_MISPLACED = {
    "with": "'with' belongs under a 'run' or a tool. Indent it there.",
    "available": "'available when' belongs under a tool in 'reasoning.actions'.",
    "elif": "There is no 'elif'. Write 'else if'.",
}


def read_procedure(field: Field) -> list[Statement]:
    """Statements under a key, with or without `->`. Plain text is one statement."""
    source, tokens = field.source, field.tokens()
    arrow = tokens.take("->")
    if tokens.token.startswith("|"):
        return [read_template(source, field.line, tokens.at)]
    if tokens.kind != "end" and not arrow:
        return [field.text()]
    with source:
        tokens.finish()
    return _statements(source, field.line.children)


def read_binding(field: Field) -> Binding | None:
    source, tokens = field.source, field.tokens()
    binding = None
    with source:
        call = Call(tokens.reference("@actions.name or @utils.transition"))
        binding = Binding(field.key, field.at, call)
        while tokens.take(",") or tokens.token in ("to", "with"):
            _clause(source, tokens, binding)
        tokens.finish()
    if binding is None:
        return None
    properties, rest = [], []
    for line in field.line.children:
        tokens = Tokens(source.text, line.start, line.end)
        if _PROPERTY.match(source.text, line.start, line.end):
            properties.append(line)
        elif tokens.token in ("to", "with", "available"):
            with source:
                _clause(source, tokens, binding)
                finish(source, line, tokens)
        else:
            rest.append(line)
    binding.description = string_of(_TOOL.pick(read_fields(source, properties)), "description")
    binding.call.then = _statements(source, rest)
    return binding


def _clause(source: Source, tokens: Tokens, binding: Binding) -> None:
    if tokens.take("to"):
        binding.to = tokens.reference("@topic.name")
    elif tokens.take("available"):
        tokens.expect("when")
        binding.guards.append(_condition(source, tokens))
    else:
        _arguments(source, tokens, binding.call)


def _arguments(source: Source, tokens: Tokens, call: Call) -> None:
    tokens.expect("with")
    while True:
        at, name = tokens.at, tokens.name("the name of an input")
        tokens.expect("=")
        if name in call.arguments:
            source.error(at, repeated(source, name, call.arguments[name].at))
        call.arguments[name] = Argument(None if tokens.take("...") else tokens.expression(), at)
        if not tokens.take(","):
            return
        tokens.take("with")


def _condition(source: Source, tokens: Tokens) -> Condition:
    at, test = tokens.at, tokens.expression()
    return Condition(test, " ".join(source.text[at : tokens.at].split()), at)


def _statements(source: Source, lines: list[Line]) -> list[Statement]:
    statements: list[Statement] = []
    for line in lines:
        if source.text.startswith("|", line.start):
            statements.append(read_template(source, line, line.start))
            continue
        tokens = Tokens(source.text, line.start, line.end)
        with source:
            if tokens.take("if"):
                statements.append(If([_arm(source, line, tokens)]))
            elif tokens.take("else"):
                last = statements[-1] if statements else None
                if not isinstance(last, If) or last.arms[-1][0].test is ELSE:
                    raise Mistake(line.start, "This 'else' has no 'if'. Line it up with one.")
                last.arms.append(_arm(source, line, tokens, conditional=tokens.take("if")))
            else:
                statements.append(_statement(source, line, tokens))
    return statements


def _arm(
    source: Source, line: Line, tokens: Tokens, conditional: bool = True
) -> tuple[Condition, list[Statement]]:
    # The body is read even after a mistake in the condition, for the mistakes in it.
    condition = Condition(Constant(False) if conditional else ELSE, "else", line.start)
    with source:
        if conditional:
            condition = _condition(source, tokens)
        tokens.expect(":")
        tokens.finish()
        if not line.children:
            raise Mistake(line.start, "This branch is empty. Indent its statements under it.")
    return condition, _statements(source, line.children)


def _statement(source: Source, line: Line, tokens: Tokens) -> Statement:
    statement: Statement
    if tokens.take("set"):
        variable = tokens.variable()
        tokens.expect("=")
        statement = Set(variable, tokens.expression())
    elif tokens.take("transition"):
        tokens.expect("to")
        statement = Transition(tokens.reference("@topic.name"))
    elif tokens.take("run"):
        return _run(source, line, tokens)
    elif tokens.take("collect"):
        variable = tokens.variable()
        tokens.finish()
        fields = _COLLECT.pick(read_fields(source, line.children))
        if "message" not in fields:
            raise Mistake(
                line.start, "'collect' needs a question. Add 'message: \"...\"' under it."
            )
        return Collect(variable, fields["message"].text())
    else:
        word = tokens.token
        hint = source.suggest(word, _WORDS) or " Start text with '|'."
        raise Mistake(line.start, _MISPLACED.get(word, f"{quote(word)} starts no statement.{hint}"))
    finish(source, line, tokens)
    return statement


def _run(source: Source, line: Line, tokens: Tokens) -> Statement:
    call = Call(tokens.reference("@actions.name"))
    if str(call.target) == "@utils.transition":
        tokens.expect("to")
        transition = Transition(tokens.reference("@topic.name"))
        finish(source, line, tokens)
        return transition
    with source:
        if tokens.token == "with":
            _arguments(source, tokens, call)
        tokens.finish()
    rest = []
    for child in line.children:
        tokens = Tokens(source.text, child.start, child.end)
        if tokens.token != "with":
            rest.append(child)
            continue
        with source:
            _arguments(source, tokens, call)
            finish(source, child, tokens)
    call.then = _statements(source, rest)
    return call
