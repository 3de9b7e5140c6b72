"""Reads statements, and the tools of `reasoning.actions`."""

import re

from cuecard.script.expressions import Tokens
from cuecard.script.fields import Field, finish, pick, read_fields, repeated, string_of
from cuecard.script.indentation import Line
from cuecard.script.keys import QUESTIONS, TOOL, Keys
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
_WORDS = ("set", "run", "if", "else", "transition", "ask", "collect", "with", "available")
_MISPLACED = {
    "with": "'with' belongs under a 'run' or a tool. Indent it there.",
    "available": "'available when' belongs under a tool in 'reasoning.actions'.",
}
_HINTS = {"elif": " There is no 'elif'. Write 'else if'."}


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
    if arrow and not field.line.children:
        source.rejected(field.at, "invalid-value", "Salesforce rejects '->' with nothing under it.")
    return _statements(source, field.line.children)


def read_binding(field: Field) -> Binding | None:
    source, tokens = field.source, field.tokens()
    binding = None
    with source:
        call = Call(tokens.reference("@actions.name or @utils.transition"), field.at)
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
            if tokens.token == "to":
                message = "Salesforce rejects 'to' on a line of its own. Move it to the line above."
                source.rejected(line.start, "unsupported", message)
            with source:
                _clause(source, tokens, binding)
                finish(source, line, tokens)
        else:
            rest.append(line)
    fields = pick(TOOL, read_fields(source, properties))
    binding.description = string_of(fields, "description")
    binding.label = string_of(fields, "label")
    binding.call.then = then = _statements(source, rest)
    if str(binding.call.target) != "@utils.transition":
        if binding.to:
            message = "Only @utils.transition takes 'to', so this leads nowhere."
            source.warning(binding.to.at, "no-effect", message)
        binding.to = None
    elif not binding.to and then and isinstance(last := then[-1], Transition):
        binding.to, binding.call.then = last.target, then[:-1]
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
            message = f"{repeated(source, name, call.arguments[name].at)} Only this one counts."
            source.warning(at, "duplicate", message)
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
                statements.append(If([_arm(source, line, tokens)], line.start))
            elif tokens.take("else"):
                last = statements[-1] if statements else None
                if not isinstance(last, If) or last.arms[-1][0].test is ELSE:
                    raise Mistake(line.start, "This 'else' has no 'if'. Line it up with one.")
                last.arms.append(_arm(source, line, tokens, conditional=tokens.take("if")))
            elif tokens.token in _MISPLACED:
                source.warning(line.start, "no-effect", _MISPLACED[tokens.token])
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
        if conditional or tokens.kind != "end":
            tokens.expect(":")
        else:
            source.warning(line.start, "syntax", "This 'else' lacks its ':'.")
        tokens.finish()
        if not line.children:
            raise Mistake(line.start, "This branch is empty. Indent its statements under it.")
    return condition, _statements(source, line.children)


def _statement(source: Source, line: Line, tokens: Tokens) -> Statement:
    statement: Statement
    if tokens.take("set"):
        variable = tokens.variable()
        tokens.expect("=")
        statement = Set(variable, tokens.expression(), line.start)
    elif tokens.take("transition"):
        tokens.expect("to")
        statement = Transition(tokens.reference("@topic.name"), line.start)
    elif tokens.take("run"):
        return _run(source, line, tokens)
    elif tokens.take("collect"):
        return _question(source, line, tokens, "collect")
    elif tokens.take("ask"):
        tokens.expect("for")
        return _question(source, line, tokens, "ask for")
    else:
        word = tokens.token
        hint = _HINTS.get(word) or source.suggest(word, _WORDS) or " Start text with '|'."
        raise Mistake(line.start, f"{quote(word)} starts no statement.{hint}")
    finish(source, line, tokens)
    return statement


def _question(source: Source, line: Line, tokens: Tokens, keyword: str) -> Collect:
    variable, key = tokens.variable(), QUESTIONS[keyword]
    tokens.finish()
    fields = pick(Keys(key), read_fields(source, line.children))
    if key not in fields:
        raise Mistake(line.start, f"'{keyword}' needs a question. Add '{key}: \"...\"' under it.")
    return Collect(variable, fields[key].text(), keyword, line.start)


def _run(source: Source, line: Line, tokens: Tokens) -> Statement:
    call = Call(tokens.reference("@actions.name"), line.start)
    if call.target.namespace == "utils":
        message = "Salesforce rejects a utility under 'run'. Write 'transition to', or use a tool."
        source.rejected(call.target.at, "unsupported", message)
    if str(call.target) == "@utils.transition":
        tokens.expect("to")
        transition = Transition(tokens.reference("@topic.name"), line.start)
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
