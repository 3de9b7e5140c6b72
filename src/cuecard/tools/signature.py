"""A function's parameters: which a model fills, what it is told of them, how they are passed."""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from inspect import Parameter
from typing import Any, get_args, get_origin

from cuecard.prompt.config import ReadonlyContext
from cuecard.tools import hints
from cuecard.tools.base import Arguments, ToolContext
from cuecard.tools.docstrings import split_docstring
from cuecard.tools.hints import NO_DEFAULT, Field
from cuecard.tools.results import with_default
from cuecard.tools.shapes import shape_of_fields

_CONTEXT_NAMES = ("ctx", "tool_context")  # where there is no annotation to say so


def layers(function: Any) -> Iterator[Any]:
    """A callable, then what it wraps, down to the function that its author wrote."""
    while True:
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__") and not inspect.isclass(function):
            function = function.__wrapped__
        else:
            return


class Signature:
    """Raises `TypeError` or `ValueError` for a function that a model could not call."""

    def __init__(self, function: Any) -> None:
        chain = list(layers(function))
        if not callable(written := chain[-1]):
            raise TypeError("it is not a function.")
        owner = written
        if not inspect.isroutine(written) and not inspect.isclass(written):
            owner = inspect.unwrap(type(written).__call__)
        elif inspect.isclass(written) and "__init__" in vars(written):
            owner = written if hints.fields_of(written) is not None else vars(written)["__init__"]
        self._fixed = {key for each in chain if isinstance(each, partial) for key in each.keywords}
        callee = function.__func__ if isinstance(function, classmethod) else function
        parameters = list(hints.parameters_of(callee).values())
        self.is_method = isinstance(function, classmethod) or _takes_self(parameters, written)
        self._parameters = [p for p in parameters[self.is_method :] if p.name not in self._fixed]
        _refuse_a_bare_wrapper(self._parameters, written)

        self._by_position = not self._fixed and any(map(_takes_no_keywords, chain[:-1]))
        self._contexts: list[str] = []
        fields: list[Field] = []
        others = None
        for parameter in self._parameters:
            kind = _type_of(parameter, owner)
            if kind is ToolContext:
                self._contexts.append(parameter.name)
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                if self._is_meant(parameter, kind):
                    fields.append(Field(parameter.name, parameter.name, list[kind], False))  # type: ignore[valid-type]
            elif parameter.kind is not Parameter.VAR_KEYWORD:
                fields.append(hints.field_of(parameter, kind))
            elif getattr(get_origin(kind), "_name", "") == "Unpack":
                fields += hints.fields_of(get_args(kind)[0]) or []
            elif self._is_meant(parameter, kind):
                others = kind

        texts = [inspect.getdoc(each) for each in (*chain, owner) if _has_own_docstring(each)]
        text = "\n\n".join(dict.fromkeys(filter(None, texts)))
        names = {*[field.name for field in fields], *self._contexts, *self._fixed}
        self.description, said = split_docstring(text, names)
        for name, declared in getattr(written, "__pydantic_fields__", {}).items():
            said.setdefault(declared.alias or name, declared.description or "")
        self._defaults = {f.name: f.default for f in fields if f.default is not NO_DEFAULT}
        self._shape = shape_of_fields([_without_prose(field) for field in fields], others)
        self.schema = self._shape.schema
        properties = self.schema.setdefault("properties", {})
        if len(properties) != len(fields):
            raise TypeError("two of its parameters have one name in JSON, or one has no schema.")
        for key, field in zip(properties, fields, strict=True):
            properties[key] = _described(properties[key], field, said.get(field.name))

    def _is_meant(self, parameter: Parameter, kind: Any) -> bool:
        """Whether `*args` or `**kwargs` takes values, and is not there only to ignore them."""
        alone = len(self._parameters) - len(self._contexts) == 1
        return kind is not Any or (alone and not parameter.name.startswith("_"))

    def parse(self, text: str) -> Arguments:
        given: Arguments = self._shape.parse(text)
        if taken := given.keys() & {*self._fixed, *self._contexts}:  # only `**kwargs` lets them by
            raise ValueError(f"Object contains unknown field `{min(taken)}`")
        return given | {
            name: copy(default) if isinstance(default, list | dict | set) else default
            for name, default in self._defaults.items()
            if name not in given
        }

    def bind(self, function: Any, arguments: Arguments, ctx: ToolContext) -> Callable[[], Any]:
        named: Arguments = arguments | dict.fromkeys(self._contexts, ctx)
        spreads = self._by_position or any(
            p.kind is Parameter.VAR_POSITIONAL and named.get(p.name) for p in self._parameters
        )
        positional: list[Any] = []
        for parameter in self._parameters:
            name, kind = parameter.name, parameter.kind
            if kind is Parameter.VAR_POSITIONAL:
                positional += named.pop(name, ())
            elif kind is Parameter.POSITIONAL_ONLY or (spreads and kind < Parameter.KEYWORD_ONLY):
                if name not in named and parameter.default is NO_DEFAULT:
                    raise TypeError(f"The argument '{name}' is missing.")
                positional.append(named.pop(name, parameter.default))
        return partial(function, *positional, **named)


def _takes_self(parameters: list[Parameter], written: Any) -> bool:
    """Whether this is a method being decorated in the body of its class."""
    outer = getattr(written, "__qualname__", "").rpartition(".")[0]
    if not (outer and parameters and parameters[0].name in ("self", "cls")) or outer[-1] == ">":
        return False
    if not any(frame.f_code.co_qualname == outer for frame in hints.enclosing_frames(written)):
        raise TypeError("it is a method. Take it from an object of its class.")
    return True


def _takes_no_keywords(wrapper: Any) -> bool:
    """As `singledispatch`, or a decorator whose wrapper is written `(*args)`."""
    if not inspect.isfunction(wrapper):
        return False
    return hasattr(wrapper, "dispatch") or not wrapper.__code__.co_flags & inspect.CO_VARKEYWORDS


def _refuse_a_bare_wrapper(parameters: list[Parameter], written: Any) -> None:
    passes_all = [p.kind for p in parameters] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
    if passes_all and inspect.isfunction(written):
        inner = inspect.getclosurevars(written).nonlocals.values()
        if any(map(callable, inner)):
            raise TypeError("a decorator hides its parameters. Use @functools.wraps in it.")


def _type_of(parameter: Parameter, owner: Any) -> Any:
    """Its annotation, or `ToolContext` for any way to ask for the context."""
    annotation = Any if parameter.annotation is Parameter.empty else parameter.annotation
    if _names_a_context(annotation):  # nothing need be imported for it, nor for its `Deps`
        return ToolContext
    try:
        kind = hints.resolve(annotation, owner)
    except TypeError:
        if parameter.name in _CONTEXT_NAMES:
            return ToolContext
        raise
    bare = hints.unwrap(kind)[0]
    members = get_args(bare) if hints.is_union(bare) else [bare]
    if any(_is_context(hints.unwrap(member)[0]) for member in members):
        return ToolContext
    if any(_is_context(part) for part, _ in hints.walk(kind)):
        raise TypeError(f"'{parameter.name}' holds a context. Make that a parameter of its own.")
    return ToolContext if parameter.name in _CONTEXT_NAMES and kind in (Any, object) else kind


def _is_context(kind: Any) -> bool:
    cls = get_origin(kind) or kind
    if not inspect.isclass(cls):
        return False
    is_adks = cls.__module__.startswith("google.adk.") and cls.__name__.endswith("Context")
    return is_adks or issubclass(cls, ReadonlyContext)  # ours has the `state` that its tools use


def _names_a_context(annotation: Any) -> bool:
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str) or "Context" not in text:
        return False
    with suppress(SyntaxError):
        return _is_context_node(ast.parse(text.strip(), mode="eval").body)
    return False


def _is_context_node(node: ast.expr) -> bool:
    match node:
        case ast.Constant(str(text)):
            return _names_a_context(text)
        case ast.BinOp(left, ast.BitOr(), right):
            return _is_context_node(left) or _is_context_node(right)
        case ast.Subscript(head, inner):
            if ast.unparse(head).endswith(("Optional", "Union", "Annotated")):
                return any(map(_is_context_node, getattr(inner, "elts", [inner])))
            return _is_context_node(head)
    return ast.unparse(node).rpartition(".")[2] in ("ToolContext", "ReadonlyContext")


def _has_own_docstring(layer: Any) -> bool:
    """Not that of `partial`, of a wrapper's class or of a dataclass, which say nothing of it."""
    if inspect.isclass(layer):
        return not (layer.__doc__ or f"{layer.__name__}(").startswith(f"{layer.__name__}(")
    is_wrapper = isinstance(layer, partial) or hasattr(layer, "__wrapped__")
    return inspect.isroutine(layer) or not is_wrapper or "__doc__" in vars(layer)


def _without_prose(field: Field) -> Field:
    """`_described` adds those words, which spares a plain tool the import of pydantic."""
    bare, metadata = hints.unwrap(field.kind)
    kept = [note for note in metadata if not hints.prose(note)]
    return field._replace(kind=hints.annotated(bare, *kept)) if len(kept) < len(metadata) else field


def _described(schema: dict[str, Any], field: Field, in_docstring: str | None) -> dict[str, Any]:
    said = [schema.get("description"), *map(hints.prose, hints.unwrap(field.kind)[1]), in_docstring]
    if any(said):
        schema = schema | {"description": " ".join(dict.fromkeys(filter(None, said)))}
    if field.default is None and "type" in schema:  # `name: str = None` does not take null
        return schema
    return with_default(schema, field.default)
