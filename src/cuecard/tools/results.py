"""A tool's result as a model is given it: whole, or not at all."""

import base64
import dataclasses
import io
import json
import os
import re
from collections import UserString
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from types import SimpleNamespace
from typing import Any

import msgspec

from cuecard.core.errors import ToolError
from cuecard.core.messages import Image, Pdf
from cuecard.tools.base import ToolOutput

MAX_ITEMS = 1_000_000  # taken from an iterator, which may be endless
MAX_MEDIA_BYTES = 20 * 2**20  # no provider takes a larger image or document in a request
_MEDIA = {  # all that models take
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_OF_MARKUP = "get_payload", "prettify"  # an email and Beautiful Soup: `str` gives the whole
_BINARY = bytes, bytearray, memoryview


def output_of(value: Any) -> ToolOutput:
    """Text as it is, images and PDFs as such, and all else as JSON. Raises `ToolError`."""
    if isinstance(value, ToolOutput):
        return value
    if value is None or type(value) is str:
        return ToolOutput(value or "")
    writer = _Writer()
    try:
        text = writer.write(value)
    except ToolError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        why = "it holds itself" if isinstance(error, RecursionError) else str(error).rstrip(".")
        raise ToolError(f"The tool ran, but its result cannot be sent: {why}.") from error
    if text.startswith('"'):  # a date, an enum member, a path, bytes
        text = json.loads(text)
    return output_with(text, writer.media)


def output_with(text: str, media: list[Image | Pdf]) -> ToolOutput:
    images = tuple([each for each in media if isinstance(each, Image)])
    return ToolOutput(text, images, tuple([each for each in media if isinstance(each, Pdf)]))


def label_of(media: list[Image | Pdf]) -> str:
    """What stands in the text for the last of these."""
    number = sum(type(each) is type(media[-1]) for each in media)
    return f"[{'image' if isinstance(media[-1], Image) else 'PDF'} {number}]"


def json_of(value: Any, *, aliases: bool = True) -> str:
    """JSON that the value's own type reads back. Raises `TypeError` or `ValueError`."""
    return _Writer(by_alias=aliases, round_trip=True).write(value)


def with_default(schema: dict[str, Any], default: Any) -> dict[str, Any]:
    """The schema with its default, if that is plain enough to show."""
    with suppress(TypeError, ValueError, RecursionError):
        plain = msgspec.to_builtins(default, enc_hook=os.fspath)
        return schema | {"default": json.loads(json.dumps(plain, allow_nan=False))}
    return schema


def drained(items: Iterable[Any]) -> list[Any]:
    taken = list(islice(items, MAX_ITEMS + 1))
    if len(taken) > MAX_ITEMS:
        raise ToolError(f"The tool ran, but its result has over {MAX_ITEMS:,} items.")
    return taken


def media_of(data: bytes, name: str = "") -> Image | Pdf | None:
    """Bytes as an image or a PDF, if they are one."""
    kind = next((kind for kind, start in _MEDIA.items() if re.match(start, data)), None)
    if kind is None:
        return None
    if len(data) > MAX_MEDIA_BYTES:
        raise ToolError(f"The tool ran, but its {kind} is over {MAX_MEDIA_BYTES // 2**20} MiB.")
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return Pdf(url, name) if kind == "application/pdf" else Image(url, name)


class _Writer:
    def __init__(self, **dumping: bool) -> None:
        self.media: list[Image | Pdf] = []
        self._dumping = {"by_alias": True, **dumping}

    def write(self, value: Any) -> str:
        # Unlike msgspec, `json` does not turn an infinity or a NaN into null.
        return json.dumps(self._plain(value), ensure_ascii=False, separators=(",", ":"))

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, float, bool):
            return value
        if kind in (list, tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, Mapping):
            return {self._key(key): self._plain(item) for key, item in value.items()}
        if isinstance(value, (*_BINARY, Image, Pdf)):
            return self._binary(value)
        if hasattr(kind, "__pydantic_serializer__"):
            dump = value.__pydantic_serializer__.to_python
            with suppress(ValueError):  # bytes that are not text, or a type that it lacks
                return self._plain(dump(value, mode="json", **self._dumping))
            return self._plain(dump(value, **self._dumping))
        if isinstance(value, msgspec.Struct):
            return self._plain(_struct(value))
        if dataclasses.is_dataclass(kind):
            return self._plain({f.name: getattr(value, f.name) for f in dataclasses.fields(kind)})
        if isinstance(value, set | frozenset):
            return sorted(map(self._plain, value), key=str)  # the same text each time
        return self._plain(msgspec.to_builtins(value, builtin_types=_BINARY, enc_hook=_simpler))

    def _key(self, key: Any) -> Any:
        plain = self._plain(key)
        return self.write(plain) if isinstance(plain, list | dict) else plain

    def _binary(self, value: Any) -> str:
        if found := value if isinstance(value, Image | Pdf) else media_of(bytes(value)):
            self.media.append(found)
            return label_of(self.media)
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            raise ValueError("it has bytes that are not UTF-8 text, an image or a PDF") from None


def _struct(value: msgspec.Struct) -> Any:
    config = value.__struct_config__
    pairs = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
    tag = {} if config.tag is None else {config.tag_field: config.tag}
    fields = tag | {key: item for key, item in pairs if item is not msgspec.UNSET}
    return list(fields.values()) if config.array_like else fields


def _simpler(value: Any) -> Any:
    """The whole content of an object that JSON has no form for, by the usual conventions."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, io.IOBase):
        return value.getvalue() if hasattr(value, "getvalue") else value.read()
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(type(value), "itertext"):  # XML, whose keys are only its attributes
        from xml.etree.ElementTree import tostring

        return tostring(value, encoding="unicode")
    if isinstance(value, UserString) or any(hasattr(type(value), name) for name in _OF_MARKUP):
        return str(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if getattr(getattr(value, "dtype", 0), "char", "") in ("m", "M") and hasattr(
        value, "tobytes"
    ):  # or times become numbers
        return value.astype(str).tolist()
    if hasattr(value, "reset_index"):  # pandas
        if not hasattr(value, "columns"):
            return list(value.items()) if value.index.has_duplicates else value.to_dict()
        if type(value.index).__name__ != "RangeIndex":
            value = value.reset_index(allow_duplicates=True)
        table = value.astype(object).where(value.notna(), None).to_dict("split")
        if value.columns.has_duplicates:
            return {"columns": table["columns"], "rows": table["data"]}
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    for name in ("to_pydatetime", "to_dicts", "to_pylist", "tolist", "to_dict", "_asdict"):
        if callable(method := getattr(value, name, None)):
            return method()
    if hasattr(value, "_repr_png_"):  # Pillow
        return value._repr_png_()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # a database's row
        keys = list(value.keys())
        if len(set(keys)) < len(keys):  # two columns of one name
            return list(zip(keys, value, strict=True))
        return {key: value[key] for key in keys}
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    text_of_its_own = type(value).__str__ not in (object.__str__, type(value).__repr__)
    if isinstance(value, Number) or (text_of_its_own and not hasattr(value, "__len__")):
        if not re.search(r" object at 0x\w+>", text := str(value)):
            return text
    elif isinstance(value, Iterable):
        return drained(value)
    raise TypeError(
        f"a {type(value).__name__} has no form as text. Return a string, a dict or a dataclass"
    )
