"""Markdown as a tree of a few harmless elements. The page builds them, and never parses HTML."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

Node = str | list[Any]  # text, or [tag, attributes, *children]
MAX_LENGTH = 100_000
MAX_DEPTH = 40
_SCHEMES = ("http://", "https://", "mailto:")


def tree_of(text: str) -> list[Node]:
    """Text that is too long or too deeply nested stays as it was written."""
    plain: list[Node] = [["p", {}, text]]
    if len(text) > MAX_LENGTH:
        return plain
    blocks = _parser().parse(text)
    stack: list[list[Any]] = [[]]
    for token in [each for block in blocks for each in block.children or [block]]:
        if token.hidden:
            continue
        if token.nesting < 0:
            stack.pop()
            continue
        stack[-1].append(node := _node(token))
        if token.nesting > 0 and isinstance(node, list):
            stack.append(node)
        if len(stack) > MAX_DEPTH:
            return plain
    return stack[0] or plain


def _node(token: "Token") -> Node:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {}, token.content.removesuffix("\n")]
        case "code_inline":
            return ["code", {}, token.content]
        case "softbreak" | "hardbreak":
            return "\n"
        case "link_open":
            return _link(token.attrs["href"])
        case "image":  # fetching it would tell another host what the address holds
            return [*_link(token.attrs["src"]), f"[image: {token.content or 'no description'}]"]
        case "ordered_list_open":
            return ["ol", {"start": token.attrs.get("start")}]
    return [token.tag, {}] if token.tag else token.content


def _link(address: object) -> list[Any]:
    if not str(address).lower().startswith(_SCHEMES):
        return ["span", {"title": address}]
    return ["a", {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}]


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # Definitions of references stay text, or a line of the answer would not be shown.
    return MarkdownIt("js-default", {"html": False}).disable("reference")
