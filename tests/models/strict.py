"""A loopback server for all four APIs that enforces each provider's documented rules.

To "CALL a b" it answers with reasoning, some text and calls to the tools a and b. To anything
else it answers with reasoning and `ANSWER`. While `script` has items, each request takes the next
as its calls: a list of (name, arguments). A broken rule gets a 400, and is kept in `faults`.
"""

import base64
import hashlib
import itertools
import json
import re
from dataclasses import dataclass, field

from aiohttp import web

from tests.models import sdk_types

PIECES = ["Hé", "llo, ", "世界"]
ANSWER = "".join(PIECES)
ARGUMENTS = '{"key":"é"}'
ID = re.compile(r"[\w-]{1,40}", re.ASCII)
NAME = re.compile(r"[A-Za-z_][\w-]{0,63}", re.ASCII)
BOUND = ("claude-opus-5-6", "claude-sonnet-5-6")
UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


@dataclass
class Seen:
    """One request, as the model would perceive it."""

    body: dict
    headers: dict
    instructions: list = field(default_factory=list)
    user_texts: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    reasoning: int = 0  # pieces of it that came back
    asked: str = ""  # the user's text, if that is what the history ends with
    scripted: list | None = None
    must_call: bool = False

    def hear(self, text):
        self.user_texts.append(text)
        self.asked = text

    @property
    def wanted(self):
        if self.scripted is not None:
            return [(name, json.dumps(arguments)) for name, arguments in self.scripted]
        return [(name, ARGUMENTS) for name in self.asked.partition("CALL ")[2].split()]


def text_of(content):
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def without_marks(value):
    if isinstance(value, dict):
        return {k: without_marks(v) for k, v in value.items() if k != "cache_control"}
    return [without_marks(v) for v in value] if isinstance(value, list) else value


def sign(*value):
    digest = hashlib.sha256(json.dumps(without_marks(list(value))).encode()).digest()
    return base64.b64encode(digest).decode()


def sse(events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def check_closed(schema, all_required):
    if isinstance(schema, list):
        for inner in schema:
            check_closed(inner, all_required)
    elif isinstance(schema, dict):
        assert "default" not in schema, "strict schemas take no defaults"
        assert "$ref" not in schema or len(schema) == 1, "$ref cannot have keywords"
        assert "enum" not in schema or "type" in schema, "schema must have a 'type' key"
        if schema.get("type") == "object":
            assert schema.get("additionalProperties") is False, "objects must be closed"
            assert not all_required or set(schema["required"]) == set(schema["properties"])
        check_closed(list(schema.values()), all_required)


def check_root(parameters):
    assert parameters["type"] == "object" and "properties" in parameters
    assert not parameters.keys() & {"anyOf", "oneOf", "allOf", "not"}, "not at the top level"


class StrictProvider:
    def __init__(self):
        self.seen, self.faults, self.script = [], [], []
        self._numbers = itertools.count()
        self._followers = {}  # Responses: the item that followed each piece of reasoning

    async def handle(self, request):
        paths = {
            "/v1/chat/completions": "chat",
            "/v1/responses": "responses",
            "/v1/messages": "anthropic",
        }
        gemini = re.fullmatch(
            r"/v1beta/models/[\w.-]+:streamGenerateContent\?alt=sse", request.path_qs
        )
        if not (api := "gemini" if gemini else paths.get(request.path)):
            return web.json_response({"error": {"message": "no such path"}}, status=404)
        seen = Seen(await request.json(), {k.lower(): v for k, v in request.headers.items()})
        seen.scripted = self.script.pop(0) if self.script else None
        try:
            sdk_types.check(api, seen.body)
            events = list(getattr(self, api)(seen.body, seen))
        except (AssertionError, LookupError, ValueError) as fault:
            self.faults.append(f"{api}: {fault!r} in {seen.body}")
            return web.json_response({"error": {"message": repr(fault)}}, status=400)
        self.seen.append(seen)
        return web.Response(text=sse(events), content_type="text/event-stream")

    def _openai_rules(self, body, seen, history, name_of, answer):
        seen.tools = [name_of(tool) for tool in body.get("tools", ())]
        assert body.get("tools") != [], "tools cannot be empty"
        for tool in body.get("tools", ()):
            check_root(tool.get("function", tool)["parameters"])
        if choice := body.get("tool_choice"):
            assert seen.tools, "tool_choice needs tools"
            if isinstance(choice, str):
                choice = {"mode": choice, "tools": body["tools"] * (choice != "none")}
            among = choice.get("allowed_tools", choice)
            only, seen.must_call = (
                among.get("tools", [among]),
                among.get("mode") in (None, "required"),
            )
            assert {name_of(tool) for tool in only} <= set(seen.tools)
            seen.tools = [name_of(tool) for tool in only]
        assert len(body.get("prompt_cache_key", "")) <= 64
        marks = str(history).count("prompt_cache_breakpoint")
        if re.search(r"gpt-(5\.6|6)", body["model"]):
            assert marks <= 4
        else:
            assert not marks and "prompt_cache_options" not in body
        if answer and answer["strict"]:
            assert answer["schema"]["type"] == "object"
            check_closed(answer["schema"], all_required=True)

    def chat(self, body, seen):
        messages, waiting, last = body["messages"], [], None
        answer = body.get("response_format", {}).get("json_schema")
        self._openai_rules(body, seen, messages, lambda tool: tool["function"]["name"], answer)
        templated = "gpt-" not in body["model"]
        if body["model"] == "gpt-5.6-sol" and "tools" in body:
            assert body["reasoning_effort"] == "none"
        for at, message in enumerate(messages):
            role = message["role"]
            if role == "tool":
                assert not templated or message["tool_call_id"] == waiting[0], "out of order"
                waiting.remove(message["tool_call_id"])
            assert role == "tool" or not waiting, "every call needs its result next"
            if role == "system":
                assert at == 0 or not templated, "System message must be at the beginning"
                seen.instructions.append(text_of(message["content"]))
                continue
            if templated and role != "tool":
                assert role != (last or "assistant"), "roles must alternate"
                assert (last, role) != ("tool", "user"), "Unexpected role 'user' after role 'tool'"
            last, seen.asked = role, ""
            assert message["content"] or message.get("tool_calls")
            if role == "user":
                seen.hear(text_of(message["content"]))
            for call in message.get("tool_calls", ()):
                assert ID.fullmatch(call["id"]) and NAME.fullmatch(call["function"]["name"])
                assert isinstance(json.loads(call["function"]["arguments"]), dict)
                waiting.append(call["id"])
        assert not waiting

        def chunk(delta, finish=None):
            return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        yield from (chunk({"content": piece}) for piece in PIECES)
        for index, (name, _) in enumerate(seen.wanted):
            call = {"index": index, "id": f"call_{next(self._numbers)}", "function": {"name": name}}
            yield chunk({"tool_calls": [call]})
        for pieces in itertools.zip_longest(*[written for _, written in seen.wanted]):
            for index, piece in enumerate(pieces):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, "tool_calls" if seen.wanted else "stop")
        cache = {"cached_tokens": 60, "cache_write_tokens": 30}
        usage = {"prompt_tokens": 100, "completion_tokens": 9, "prompt_tokens_details": cache}
        yield from ({"choices": [], "usage": usage}, "[DONE]")

    def responses(self, body, seen):
        items, waiting = body["input"], []
        answer = body.get("text", {}).get("format")
        self._openai_rules(body, seen, items, lambda tool: tool["name"], answer)
        assert body["store"] is False
        for at, item in enumerate(items):
            kind, role = item.get("type", "message"), item.get("role")
            if role == "system":
                seen.instructions.append(text_of(item["content"]))
                continue
            seen.asked = ""
            if kind == "reasoning":
                assert item["encrypted_content"] == sign(body["model"], item["id"])
                assert items[at + 1].get("id") == self._followers[item["id"]], "orphan reasoning"
                seen.reasoning += 1
            elif item.get("id") in self._followers.values():
                assert items[at - 1].get("type") == "reasoning", "an id without its reasoning"
                assert item["phase"] in ("commentary", "final_answer")
            if kind == "function_call":
                assert ID.fullmatch(item["call_id"]) and NAME.fullmatch(item["name"])
                waiting.append(item["call_id"])
            elif kind == "function_call_output":
                waiting.remove(item["call_id"])
            elif role == "user":
                assert not waiting
                seen.hear(text_of(item["content"]))
        assert not waiting

        number, output = next(self._numbers), []
        if "include" in body:
            assert "gpt-4" not in body["model"], "Encrypted content is not supported"
            secret = sign(body["model"], f"rs_{number}")
            thought = {"type": "reasoning", "summary": [], "encrypted_content": secret}
            output.append({**thought, "id": f"rs_{number}"})
            self._followers[f"rs_{number}"] = f"msg_{number}"
        said = {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}
        phase = "commentary" if seen.wanted else "final_answer"
        output.append({**said, "id": f"msg_{number}", "phase": phase})
        for index, (name, written) in enumerate(seen.wanted):
            ids = {"id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
            output.append({"type": "function_call", **ids, "name": name, "arguments": written})
        yield from ({"type": "response.output_text.delta", "delta": piece} for piece in PIECES)
        yield from ({"type": "response.output_item.done", "item": item} for item in output)
        cache = {"cached_tokens": 60, "cache_write_tokens": 30}
        usage = {"input_tokens": 100, "output_tokens": 9, "input_tokens_details": cache}
        yield {"type": "response.completed", "response": {"status": "completed", "usage": usage}}

    def anthropic(self, body, seen):
        messages, waiting, betas = body["messages"], [], seen.headers.get("anthropic-beta", "")
        assert seen.headers["anthropic-version"] == "2023-06-01"
        assert json.dumps(body).count('"cache_control"') <= 4
        assert all(block["text"].strip() for block in body.get("system", ())), "blank text"
        seen.instructions = [text_of(body["system"])] if "system" in body else []
        seen.tools = declared = [tool["name"] for tool in body.get("tools", ())]
        for tool in body.get("tools", ()):
            check_root(tool["input_schema"])
        if answer := body.get("output_config", {}).get("format"):
            check_closed(answer["schema"], all_required=False)
        if budget := body.get("thinking", {}).get("budget_tokens"):
            assert 1024 <= budget < body["max_tokens"]
        roles = "".join(message["role"][0] for message in messages)
        assert re.fullmatch(r"us*(aus*)*", roles), f"roles out of order: {roles}"
        last_user = roles.rindex("u")
        lifetimes = re.findall(
            r'"cache_control": \{"type": "ephemeral"(, "ttl": "1h")?', json.dumps(body)
        )
        assert len(set(lifetimes)) <= 1, "a long lifetime cannot follow a short one"

        def signature(at):
            prefix = [body.get("system"), body.get("tools"), messages[:at]]
            return sign(body["model"], prefix if body["model"] in BOUND else None)

        for at, message in enumerate(messages):
            role, blocks = message["role"], message["content"]
            assert blocks and all(b["text"].strip() for b in blocks if b["type"] == "text")
            if role == "system":
                assert body["model"] in (*BOUND, "claude-opus-4-8"), "role 'system' is unsupported"
                if "clear_at" in message:
                    assert "system-clear-at" in betas and "cache_control" not in str(blocks)
                    if at < last_user:
                        continue
                for block in blocks:
                    if block["type"] == "text":
                        seen.instructions.append(block["text"])
                        continue
                    name = block["tool"]["name"]
                    assert "tool-changes" in betas and name in declared
                    added = block["type"] == "tool_addition"
                    seen.tools = [t for t in declared if (added if t == name else t in seen.tools)]
                continue
            results = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            assert sorted(map(str, results)) == sorted(waiting), "results must come first"
            assert str(blocks).count("'tool_result'") == len(waiting)
            waiting, seen.asked = [], ""
            for block in blocks:
                if block["type"] == "thinking":
                    assert block["signature"] == signature(at), "Invalid signature in thinking"
                    assert block is blocks[0] and blocks[1]["type"] == "redacted_thinking"
                    seen.reasoning += 1
                elif block["type"] == "tool_use":
                    assert ID.fullmatch(block["id"]) and NAME.fullmatch(block["name"])
                    waiting.append(block["id"])
                elif block["type"] == "text" and role == "user":
                    seen.hear(block["text"])

        if choice := body.get("tool_choice"):
            seen.must_call = choice["type"] in ("any", "tool")
            assert not seen.must_call or not (budget or body["model"] in BOUND), "cannot be forced"
            offered = seen.tools * (choice["type"] != "none")
            seen.tools = [t for t in offered if t == choice.get("name", t)]
        cache = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
        yield {"type": "message_start", "message": {"usage": {"input_tokens": 10, **cache}}}
        thinking = [{"thinking": "Hm"}, {"signature": signature(len(messages))}]
        blocks = [
            ({"type": "thinking", "thinking": "", "signature": ""}, thinking),
            ({"type": "redacted_thinking", "data": "opaque"}, []),
            ({"type": "text", "text": ""}, [{"text": piece} for piece in PIECES]),
        ]
        for name, written in seen.wanted:
            call = {"type": "tool_use", "id": f"toolu_{next(self._numbers)}", "name": name}
            blocks.append(({**call, "input": {}}, [{"partial_json": c} for c in written]))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": "tool_use" if seen.wanted else "end_turn"}
        yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 9}}
        yield {"type": "message_stop"}

    def gemini(self, body, seen):
        contents, waiting = body["contents"], []
        seen.instructions = [p["text"] for p in body.get("systemInstruction", {}).get("parts", ())]
        seen.tools = [f["name"] for t in body.get("tools", ()) for f in t["functionDeclarations"]]
        if config := body.get("toolConfig", {}).get("functionCallingConfig"):
            seen.must_call = config["mode"] == "ANY"
            only = config.get("allowedFunctionNames", seen.tools * seen.must_call)
            assert seen.must_call or config["mode"] == ("VALIDATED" if only else "NONE")
            assert set(only) <= set(seen.tools)
            seen.tools = only
        schemas = json.dumps([body.get("tools"), body["generationConfig"]])
        assert not re.search(r'"const": |"\$ref": "[^"]*", |, "\$ref": ', schemas), "unsupported"
        assert contents[0]["role"] == contents[-1]["role"] == "user"
        for content in contents:
            parts, seen.asked = content["parts"], ""
            assert parts and content["role"] in ("user", "model")
            results = [p["functionResponse"]["id"] for p in parts if "functionResponse" in p]
            assert results == waiting and len(results) in (0, len(parts))
            calls = [part for part in parts if "functionCall" in part]
            assert all(NAME.fullmatch(call["functionCall"]["name"]) for call in calls)
            assert not calls or "thoughtSignature" in calls[0], "missing a thought_signature"
            waiting = [call["functionCall"]["id"] for call in calls]
            for part in parts:
                if (signed := part.get("thoughtSignature", UNSIGNED)) != UNSIGNED:
                    assert signed == sign(
                        part.get("functionCall", {}).get("name", part.get("text"))
                    )
                    seen.reasoning += 1
                elif "text" in part:
                    assert part["text"]
                    if content["role"] == "user":
                        seen.hear(part["text"])

        def chunk(parts, **more):
            return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}]}

        yield chunk([{"text": "Hm", "thought": True}])
        yield from (chunk([{"text": piece}]) for piece in PIECES)
        last = [{"functionCall": {"name": n, "args": json.loads(a)}} for n, a in seen.wanted]
        last = last or [{"text": ""}]
        last[0]["thoughtSignature"] = sign(seen.wanted[0][0] if seen.wanted else "")
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60}
        usage |= {"candidatesTokenCount": 4, "thoughtsTokenCount": 5}
        yield chunk(last, finishReason="STOP") | {"usageMetadata": usage}
