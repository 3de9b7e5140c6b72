"""Reads the rows of a dataset, and fills them into the `{column}` placeholders of a scenario."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cuecard.core.errors import ConfigError, did_you_mean
from cuecard.core.files import MAX_FILE_BYTES, place, read_text
from cuecard.core.state import to_text
from cuecard.core.yaml_reader import Node
from cuecard.testing.format import Values

MAX_ROWS = 100_000
_TITLE_ROWS = 20  # that may stand above the header
_NAME = r"[^\W\d](?:[\w ./-]*\w)?"
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")  # escaped, or not


class Row(NamedTuple):
    id: str  # its `id` column, or else a hash, so that it stays the same when other rows change
    label: str
    where: str
    values: Values
    typed: bool  # in CSV, every value is text


def columns_in(node: Node) -> Iterator[str]:
    """The columns that a part of a scenario file names."""
    if (text := _text_of(node)) is not None:
        yield from [found[2] for found in _PLACEHOLDER.finditer(text) if found[2]]
    elif not isinstance(node.value, str):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from columns_in(child)


def _text_of(node: Node) -> str | None:
    """YAML reads an unquoted `{column}` as a mapping with no value."""
    if isinstance(node.value, dict) and len(node.value) == 1:
        ((key, child),) = node.value.items()
        if child.value == "" and not child.style and node.keys[key].column > node.column:
            return f"{{{key}}}"
    return node.value if isinstance(node.value, str) else None


def fill(node: Node, row: Row, key: str = "") -> Node:
    """A copy with the row's values, which are not scanned again. What has none is not copied."""
    if (text := _text_of(node)) is not None:
        if (whole := _PLACEHOLDER.fullmatch(text)) and whole[2]:
            return _node_of(row.values[whole[2]], node, row.typed)

        def value(found: re.Match[str]) -> str:
            if found[1]:
                return f"{{{found[1]}}}"
            inserted = to_text(row.values[found[2]])
            return re.escape(inserted) if key == "matches" else inserted

        filled, count = _PLACEHOLDER.subn(value, text)
        return replace(node, value=filled, style=node.style or '"') if count else node
    children: Any
    if isinstance(node.value, dict):
        children = {name: fill(child, row, name) for name, child in node.value.items()}
    else:
        children = [fill(child, row, key) for child in node.value if isinstance(child, Node)]
    return node if children == node.value else replace(node, value=children)


def _node_of(value: Any, at: Node, typed: bool) -> Node:
    if isinstance(value, dict):
        children = {key: _node_of(item, at, typed) for key, item in value.items()}
        return replace(at, value=children, keys=dict.fromkeys(children, at), style="")
    if isinstance(value, list):
        return replace(at, value=[_node_of(item, at, typed) for item in value], keys={}, style="")
    text = "null" if value is None else to_text(value)
    quoted = isinstance(value, str) and (typed or (text and not _is_literal(text)))
    return replace(at, value=text, keys={}, style='"' if quoted else "")


def _is_literal(cell: str) -> bool:
    """Whether a cell can be a boolean or a number and lose nothing, as 007 or 1.10 would."""
    with suppress(msgspec.DecodeError):
        return to_text(msgspec.json.decode(cell, type=int | float)) == cell
    return cell.lower() in ("true", "false", "yes", "no")


def read_rows(path: Path, columns: Collection[str]) -> list[Row]:
    """Each row has all of its values, and those of `columns` under the names given."""
    kind, file = path.suffix.lower(), place(path)
    if kind not in (".csv", ".tsv", ".jsonl", ".ndjson"):
        raise ConfigError(f"{file}: a dataset is a .csv, .tsv, .jsonl or .ndjson file.")
    typed, text = kind.endswith(("jsonl", "json")), read_text(path)
    rows: dict[str, Row] = {}
    copies = Counter[str]()
    for line, given in _json_lines(text, file) if typed else _csv(text, file, columns):
        where, folded = f"{file}:{line}", {_fold(name): value for name, value in given.items()}
        if len(rows) == MAX_ROWS:
            raise ConfigError(f"{where}: a dataset can have at most {MAX_ROWS:,} rows.")
        for name in columns:
            if name not in given and _fold(name) not in folded:
                raise _no_column(where, name, given)
        used = {name: given[name] if name in given else folded[_fold(name)] for name in columns}
        label = row_id = to_text(folded.get("id")).strip()
        if not row_id:
            content = msgspec.json.encode(folded, order="sorted")
            copies[row_id := blake2b(content, digest_size=6).hexdigest()] += 1
            row_id += f"-{copies[row_id]}" if copies[row_id] > 1 else ""
            label = f"line {line}"
        if row_id in rows:
            raise ConfigError(f"{where}: the id '{row_id}' is also at {rows[row_id].where}.")
        rows[row_id] = Row(row_id, label, where, given | used, typed)
    if not rows:
        raise ConfigError(f"{file}: has no rows.")
    return list(rows.values())


def _fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _no_column(where: str, name: str, known: Collection[str]) -> ConfigError:
    hint = did_you_mean(name, known) or f" It has: {', '.join(known):.300}."
    return ConfigError(
        f"{where}: there is no column '{name}'.{hint} For the text itself, write {{{{{name}}}}}."
    )


def _json_lines(text: str, file: str) -> Iterator[tuple[int, Values]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, msgspec.json.decode(line, type=Values)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ConfigError(
                    f"{file}:{number}: each line must be one JSON object: {error}."
                ) from None


def _csv(text: str, file: str, columns: Collection[str]) -> Iterator[tuple[int, Values]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    delimiter, above = _find_header(text, columns)
    records = islice(_records(text, file, delimiter), above, None)
    line, header = next(records, (1, []))
    names = [name.strip() for name in header]
    for name, count in Counter(map(_fold, filter(None, names))).items():
        if count > 1:
            raise ConfigError(f"{file}:{line}: there are {count} columns called '{name}'.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ConfigError(
                f"{file}:{line}: this row has {len(cells)} cells, and the header {len(names)}. "
                f"Put a cell that holds {delimiter!r} in double quotes."
            )
        if cells != header:  # as in files that were joined
            pairs = zip(names, cells + [""] * len(names), strict=False)
            yield line, {name: cell.strip() for name, cell in pairs if name}


def _find_header(text: str, columns: Collection[str]) -> tuple[str, int]:
    """The delimiter and the row that give the most of the columns which the scenario names."""
    wanted = set(map(_fold, columns))
    fits = {}
    for delimiter in ",;\t|":
        with suppress(ConfigError):
            for index, (_, cells) in enumerate(islice(_records(text, "", delimiter), _TITLE_ROWS)):
                fits[delimiter, index] = len(wanted & set(map(_fold, cells))), -index, len(cells)
    return max(fits, key=fits.__getitem__, default=(",", 0))


def _records(text: str, file: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f'{file}:{line}: this is not valid CSV: {error}. Inside quotes, write " as "".'
        ) from None
