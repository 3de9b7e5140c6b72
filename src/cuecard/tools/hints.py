"""Reading annotations: names that are not there at run time, and the fields of record types."""

import ast
import dataclasses
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from itertools import pairwise
from types import FrameType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

NO_DEFAULT: Any = inspect.Parameter.empty
_FIELD_DOCSTRING = re.compile(r"""^[ \t]+\w+ *[:=][^\n]*[^:,(\s]\n[ \t]+["']""", re.MULTILINE)

if sys.version_info >= (3, 14):  # where reading an annotation evaluates it
    from annotationlib import Format, get_annotations

    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    _signature, _annotations = inspect.signature, inspect.get_annotations


class Field(NamedTuple):
    """A parameter of a function, or a field of a record."""

    name: str
    key: str  # its name in JSON
    kind: Any
    required: bool
    default: Any = NO_DEFAULT  # also where a factory makes it


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return _signature(function).parameters


def resolve(annotation: Any, owner: Any) -> Any:
    """An annotation of the function or class `owner`, with no part of it left as a string."""
    if type(annotation) is type:
        return annotation
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    names = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
    while True:
        try:
            return get_type_hints(holder, _globals(owner), names, include_extras=True)["it"]
        except NameError as error:
            if not error.name or error.name in names:
                raise
            names[error.name] = _find_name(error.name, owner)


def _globals(owner: Any) -> dict[str, Any]:
    module = sys.modules.get(getattr(owner, "__module__", ""))
    return getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})


def enclosing_frames(owner: Any) -> Iterator[FrameType]:
    """The functions and class bodies around the definition of `owner` that are still running."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if getattr(owner, "__qualname__", "").startswith(f"{frame.f_code.co_qualname}."):
            yield frame
        frame = frame.f_back


def _find_name(name: str, owner: Any) -> Any:
    """What a type checker sees under a name that is not among the module's globals."""
    if name == getattr(owner, "__name__", None) and inspect.isclass(owner):
        return owner
    outer = _globals(owner).get(getattr(owner, "__qualname__", "").partition(".")[0])
    scopes: list[Mapping[str, Any]] = [frame.f_locals for frame in enclosing_frames(owner)]
    scopes += [vars(each) for each in (owner, outer) if inspect.isclass(each)]
    if inspect.isfunction(owner):
        scopes.append(inspect.getclosurevars(owner).nonlocals)
    for scope in scopes:
        if name in scope:
            return scope[name]
    return _import_for_checkers(name, owner)


def _import_for_checkers(name: str, owner: Any) -> Any:
    """Run the one statement under `if TYPE_CHECKING:` that defines the name."""
    scope = dict(_globals(owner))
    for block in _parsed(_module_text(owner)).body:
        if not (isinstance(block, ast.If) and "TYPE_CHECKING" in ast.unparse(block.test)):
            continue
        for statement in block.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                names = [(a.asname or a.name).partition(".")[0] for a in statement.names]
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                names = [_target(statement)]
            else:
                continue
            if name in names:
                try:
                    exec(ast.unparse(statement), scope)
                except ImportError as error:
                    raise TypeError(f"'{name}' cannot be imported: {error}") from None
    if name not in scope:
        raise TypeError(f"'{name}' is not defined yet. Define or import it first.")
    return scope[name]


def _target(statement: ast.Assign | ast.AnnAssign) -> str:
    is_plain = isinstance(statement, ast.Assign)
    return ast.unparse(statement.targets[0] if is_plain else statement.target)  # type: ignore[union-attr]


def _module_text(owner: Any) -> str:
    code = getattr(owner, "__code__", None)
    return "".join(
        linecache.getlines(code.co_filename if code else _globals(owner).get("__file__") or "")
    )


@lru_cache(8)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def unwrap(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """A type without its aliases and qualifiers, and the metadata that `Annotated` gave it."""
    metadata: tuple[Any, ...] = ()
    while True:
        origin = get_origin(kind)
        if origin is Annotated:
            kind, metadata = kind.__origin__, (*kind.__metadata__, *metadata)
        elif origin in (Final, Required, NotRequired) or _is_named(origin, "ReadOnly"):
            kind = get_args(kind)[0]
        elif isinstance(kind, TypeVar):
            limits = kind.__constraints__
            kind = kind.__bound__ or (Union[limits] if limits else Any)  # noqa: UP007
        elif getattr(kind, "__name__", "") == "JsonValue" and "pydantic" in kind.__module__:
            kind = Any  # which it is, once it has come as JSON
        elif type(origin or kind).__name__ == "TypeAliasType":
            kind = origin.__value__[get_args(kind)] if origin else kind.__value__
        elif hasattr(kind, "__supertype__"):  # a NewType
            kind = kind.__supertype__
        else:
            return kind, metadata


def _is_named(special_form: Any, name: str) -> bool:
    return getattr(special_form, "_name", "") == name


def annotated(kind: Any, *metadata: Any) -> Any:
    return Annotated[kind, *metadata] if metadata else kind


def is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, UnionType)


def prose(note: Any) -> str:
    """The words of a plain string or a `Doc` in `Annotated`."""
    text = getattr(note, "documentation", note)
    return inspect.cleandoc(text) if isinstance(text, str) else ""


def is_pydantic(thing: Any) -> bool:
    """Whether a type, an annotation or a default means something only to pydantic."""
    kind = thing if inspect.isclass(thing) else type(thing)
    return (
        any(base.__module__.startswith(("pydantic", "annotated_types")) for base in kind.__mro__)
        or hasattr(kind, "__get_pydantic_core_schema__")
        or hasattr(kind, "__pydantic_validator__")
        or hasattr(kind, "__pydantic_config__")
    )


def walk(kind: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each type that `kind` is made of, at any depth, unwrapped."""
    pending, seen = [kind], []
    while pending:
        if (current := pending.pop()) in seen:
            continue
        seen.append(current)
        bare, metadata = unwrap(current)
        yield bare, metadata
        if (fields := fields_of(bare)) is not None:
            pending += [field.kind for field in fields]
        elif get_origin(bare) is not Literal:
            pending += get_args(bare)


def is_model(kind: Any) -> bool:
    return inspect.isclass(kind) and hasattr(kind, "model_validate_json")


def is_typed_dict(kind: Any) -> bool:
    return hasattr(kind, "__required_keys__")


def fields_of(kind: Any) -> list[Field] | None:
    """What a dataclass, TypedDict, named tuple, attrs class, Struct or model is built from."""
    cls = get_origin(kind) or kind
    if not inspect.isclass(cls):
        return None
    if is_model(cls):
        fields = [
            Field(name, name, annotated(each.annotation, *each.metadata), each.is_required())
            for name, each in cls.model_fields.items()  # type: ignore[attr-defined]
        ]
    elif is_typed_dict(cls):
        fields = [
            Field(name, name, hint, _is_required(name, hint, cls))
            for name, hint in _class_hints(kind).items()
        ]
    elif issubclass(cls, msgspec.Struct):
        hints, parameters = _class_hints(kind), parameters_of(cls)
        keys = zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True)
        fields = [field_of(parameters[name], hints[name])._replace(key=key) for name, key in keys]
    elif any(hasattr(cls, mark) for mark in ("__dataclass_fields__", "__attrs_attrs__", "_fields")):
        hints = {
            name: hint.type if isinstance(hint, dataclasses.InitVar) else hint
            for name, hint in _class_hints(kind).items()
        }
        fields = [
            field_of(parameter, hints.get(name, hints.get(f"_{name}", Any)))
            for name, parameter in parameters_of(cls).items()
        ]
    else:
        return None
    return [field._replace(kind=annotated(field.kind, *_notes(cls, field))) for field in fields]


def field_of(parameter: inspect.Parameter, kind: Any) -> Field:
    name, default = parameter.name, parameter.default
    if is_pydantic(default) and hasattr(default, "is_required"):  # `count: int = Field(ge=1)`
        return Field(name, name, annotated(kind, default), default.is_required())
    if isinstance(default, dataclasses.Field | type(msgspec.field())):
        raise TypeError(f"field() is for a class. Give '{name}' a plain default.")
    has_factory = type(default).__module__.startswith("attr.")
    return Field(name, name, kind, default is NO_DEFAULT, NO_DEFAULT if has_factory else default)


def _is_required(name: str, hint: Any, cls: Any) -> bool:
    """`__required_keys__` cannot see a qualifier in an annotation that was a string."""
    origin = get_origin(hint.__origin__ if get_origin(hint) is Annotated else hint)
    return origin is Required or (origin is not NotRequired and name in cls.__required_keys__)


def _class_hints(kind: Any) -> dict[str, Any]:
    cls = get_origin(kind) or kind
    values: dict[Any, Any] = {}
    inherited = [base for each in cls.__mro__ for base in vars(each).get("__orig_bases__", ())]
    for generic in (kind, *inherited):
        variables = getattr(get_origin(generic), "__parameters__", ())
        for variable, value in zip(variables, get_args(generic), strict=False):
            values.setdefault(variable, _substitute(value, values))
    hints = {
        name: _substitute(resolve(annotation, base), values)
        for base in reversed(cls.__mro__)
        if base.__module__ not in ("builtins", "msgspec")
        for name, annotation in _annotations(base).items()
    }
    return {name: hint for name, hint in hints.items() if get_origin(hint) is not ClassVar}


def _substitute(kind: Any, values: dict[Any, Any]) -> Any:
    if isinstance(kind, TypeVar):
        return values.get(kind, kind)
    variables = getattr(kind, "__parameters__", ()) if values and get_origin(kind) else ()
    return kind[tuple(values.get(each, each) for each in variables)] if variables else kind


def _notes(cls: type, field: Field) -> Iterator[Any]:
    """What was written about a field outside its annotation."""
    if declared := getattr(cls, "__dataclass_fields__", {}).get(field.name):
        known = ("description", "examples", "gt", "ge", "lt", "le", "multiple_of", "pattern")
        given = {
            key: value
            for key, value in declared.metadata.items()
            if key in (*known, "min_length", "max_length")
        }
        if given:
            yield _OutsideAnnotation(msgspec.Meta(**given))
    if text := _field_docstring(cls, field.name):
        yield text


def _field_docstring(cls: type, name: str) -> str:
    for base in cls.__mro__:
        if base.__module__ not in ("builtins", "enum", "msgspec", "typing", "pydantic.main"):
            found = _field_docstrings(_globals(base).get("__file__") or "")
            if text := found.get((base.__name__, name)):
                return text
    return ""


class _OutsideAnnotation(NamedTuple):
    """Limits from `dataclasses.field(metadata=...)`, where msgspec does not look."""

    meta: msgspec.Meta


def meta_of(note: Any) -> msgspec.Meta | None:
    found = note.meta if isinstance(note, _OutsideAnnotation) else note
    if type(note).__name__ == "Timezone" and is_pydantic(note):  # which pydantic passes over
        return msgspec.Meta(tz=note.tz is not None)
    return found if isinstance(found, msgspec.Meta) else None


def msgspec_would_miss(note: Any) -> bool:
    if isinstance(note, msgspec.Meta):  # to msgspec, 19.99 is no multiple of 0.01
        return isinstance(note.multiple_of, float)
    return bool(prose(note)) or is_pydantic(note) or isinstance(note, _OutsideAnnotation)


def members_in_words(enum: type[Enum]) -> str:
    """What its values do not say: of `RED = auto()`, a schema shows only the 1."""
    entries = []
    for member in enum:
        value = msgspec.json.encode(member.value, enc_hook=str).decode()
        is_plain = re.sub(r"[\W_]", "", value).lower() == member.name.replace("_", "").lower()
        said = [member.name] * (not is_plain) + [_field_docstring(enum, member.name)]
        if any(said):
            entries.append(f"{value}: {', '.join(filter(None, said))}")
    return "\n".join(entries)


@lru_cache(64)
def _field_docstrings(file: str) -> dict[tuple[str, str], str]:
    """The strings that stand under fields, by class and field. Python does not keep them."""
    text = "".join(linecache.getlines(file))
    if not _FIELD_DOCSTRING.search(text):  # spares most programs the parse
        return {}
    return {
        (node.name, _target(field)): after.value.value
        for node in ast.walk(_parsed(text))
        if isinstance(node, ast.ClassDef)
        for field, after in pairwise(node.body)
        if isinstance(field, ast.Assign | ast.AnnAssign)
        and isinstance(after, ast.Expr)
        and isinstance(after.value, ast.Constant)
        and isinstance(after.value.value, str)
    }
