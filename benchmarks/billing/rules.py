"""Each provider's documented cache rules, applied to request bodies.

A token is four characters of text, and each message or tool costs four more. All three providers
match a prefix exactly, and reading an entry renews it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from .workloads import compact

Json = dict[str, Any]
ENVELOPE = 16  # characters
LIFETIMES = {"5m": 300, "1h": 3600, "30m": 1800, "12h": 43200}
SHORT = {"openai": "30m", "anthropic": "5m"}
LONG = {"openai": "12h", "anthropic": "1h"}
MINIMUM = {"openai": 1024, "anthropic": 1024, "google": 4096}  # tokens
LOOKBACK = 20  # Anthropic: blocks behind a mark. OpenAI: message ends behind its implicit mark
GEMINI_STEP = 64  # characters; its implicit cache is taken to be this fine, and never to miss


@dataclass
class Block:
    text: str
    mark: str = ""  # the lifetime that its cache mark asks for
    ends: bool = True  # it is the last of its message


@dataclass
class Call:
    blocks: list[Block]
    key: str = ""
    implicit: int | None = None  # OpenAI: the block that gets the provider's own mark

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks)


def opening(role: str) -> str:
    return f"\n{role}:".ljust(ENVELOPE)


def tool_text(name: str, description: str, parameters: Json | None) -> str:
    return f"{opening('tool')}{name} {description} {compact(parameters or {})}"


def _parts(content: Any) -> list[Json]:
    return [{"text": content}] if isinstance(content, str) else content or []


def _joined(content: Any) -> str:
    return "".join(part.get("text", "") for part in _parts(content))


def _anthropic(body: Json) -> Call:
    def mark(part: Json) -> str:
        return part["cache_control"].get("ttl", "5m") if part.get("cache_control") else ""

    def text(part: Json) -> str:
        if part.get("type") == "tool_use":
            return f"{part['name']} {compact(part['input'])}"
        if part.get("type") == "tool_result":
            return _joined(part["content"])
        return part.get("text") or compact({k: v for k, v in part.items() if k != "cache_control"})

    blocks = [
        Block(tool_text(t["name"], t.get("description", ""), t["input_schema"]), mark(t))
        for t in body.get("tools", ())
    ]
    messages = [{"role": "system", "content": body.get("system")}, *body["messages"]]
    last_user = max(at for at, message in enumerate(messages) if message["role"] == "user")
    role, lasting = "", 0
    for at, message in enumerate(messages):
        if message.get("clear_at") and at < last_user:
            continue
        for part in _parts(message["content"]):
            start = opening(message["role"]) if role != message["role"] else ""
            blocks.append(Block(start + text(part), mark(part)))
            role, lasting = message["role"], lasting if message.get("clear_at") else len(blocks) - 1
    blocks[lasting].mark = blocks[lasting].mark or mark(body)
    assert sum(bool(block.mark) for block in blocks) <= 4, "more than four marks"
    return Call(blocks)


def _openai(body: Json) -> Call:
    options = body.get("prompt_cache_options") or {}
    lifetime = options.get("ttl", "30m")
    blocks = [
        Block(tool_text(t["name"], t.get("description", ""), t["parameters"]))
        for t in body.get("tools", ())
    ]
    items = [{"role": "system", "content": body.get("instructions") or []}, *body["input"]]
    implicit = None
    for item in items:
        role = item.get("role") or item["type"]
        content = item.get("content", item.get("output"))
        if role == "function_call":
            content = f"{item['name']} {item['arguments']}"
        parts = _parts(content)
        for at, part in enumerate(parts):
            given = part.get("prompt_cache_breakpoint")
            start = opening(role[:12]) if at == 0 else ""
            mark = given.get("ttl", lifetime) if given else ""
            blocks.append(Block(start + part["text"], mark, at == len(parts) - 1))
        if role in ("user", "function_call_output") and options.get("mode") != "explicit":
            implicit = len(blocks) - 1
    if implicit is not None:
        blocks[implicit].mark = blocks[implicit].mark or lifetime
    return Call(blocks, body.get("prompt_cache_key") or "", implicit)


def _google(body: Json) -> Call:
    def text(part: Json) -> str:
        if call := part.get("functionCall") or part.get("function_call"):
            return f"{call['name']} {compact(call.get('args', {}))}"
        if result := part.get("functionResponse") or part.get("function_response"):
            return "".join(map(str, result["response"].values()))
        return str(part.get("text", ""))

    system = body.get("systemInstruction") or body.get("system_instruction") or {"parts": []}
    blocks = []
    for tool in body.get("tools", ()):
        for each in tool.get("functionDeclarations") or tool["function_declarations"]:
            schema = next((v for k, v in each.items() if k.startswith("parameters")), None)
            blocks.append(Block(tool_text(each["name"], each.get("description", ""), schema)))
    for content in [system | {"role": "system"}, *body["contents"]]:
        blocks.append(
            Block(opening(content.get("role", "user")) + "".join(map(text, content["parts"])))
        )
    return Call(blocks)


def read_request(provider: str, body: Json) -> Call:
    return {"anthropic": _anthropic, "openai": _openai, "google": _google}[provider](body)


class Cache:
    """One account's cache at one provider, and the tokens billed so far, by kind."""

    def __init__(self, provider: str) -> None:
        self.provider = provider
        self.tokens: Counter[str] = Counter()  # "input" includes "read", "write" and "long_write"
        self._entries: dict[bytes, tuple[float, float]] = {}  # last use, and lifetime

    def bill(self, call: Call, time: float) -> None:
        if self.provider == "google":
            text = call.text
            call = Call(
                [Block(text[i : i + GEMINI_STEP]) for i in range(0, len(text), GEMINI_STEP)]
            )
        digests, sizes = zip(*self._prefixes(call), strict=True)
        usable = [at for at, size in enumerate(sizes) if size >= MINIMUM[self.provider]]
        marks = [at for at in usable if call.blocks[at].mark]
        hits = [at for at in self._looked_up(call, marks, usable) if self._holds(digests[at], time)]
        done = sizes[max(hits)] if hits else 0
        self.tokens.update(input=sizes[-1], read=done)
        if hits:
            self._entries[digests[max(hits)]] = time, self._entries[digests[max(hits)]][1]
        if self.provider == "google":
            self._entries |= dict.fromkeys(digests, (time, float("inf")))
        for at in marks[-4:]:
            mark, digest = call.blocks[at].mark, digests[at]
            held = self._holds(digest, time)
            self._entries[digest] = time, self._entries[digest][1] if held else LIFETIMES[mark]
            if sizes[at] > done:
                self.tokens["long_write" if mark in LONG.values() else "write"] += sizes[at] - done
                done = sizes[at]

    def _prefixes(self, call: Call) -> Iterator[tuple[bytes, int]]:
        digest, size = blake2b(call.key.encode()), 0
        for block in call.blocks:
            digest.update(block.text.encode())
            size += len(block.text)
            yield digest.digest(), size // 4
            if self.provider == "anthropic":  # the same text in other blocks is another prefix
                digest.update(b"\0")

    def _looked_up(self, call: Call, marks: list[int], usable: list[int]) -> list[int]:
        if self.provider == "google":
            return usable
        if self.provider == "anthropic":
            return [at for mark in marks for at in range(max(0, mark - LOOKBACK + 1), mark + 1)]
        ends = [at for at in range(call.implicit or 0) if call.blocks[at].ends]
        return marks[-80:] + ends[-LOOKBACK:]

    def _holds(self, digest: bytes, time: float) -> bool:
        used, lifetime = self._entries.get(digest, (0.0, -1.0))
        return time - used <= lifetime
