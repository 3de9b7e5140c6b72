"""CPU per turn of each provider's adapter, through a Runner. Prints a Markdown table.

The server runs in another process, so only the client's time is counted. Its replies have each
API's usual envelope and, except in Chat, signed reasoning that goes back with the history.
Each reply arrives in one write. A figure is the median of `TURNS` turns in each of `SESSIONS`.
"""

import asyncio
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from aiohttp import web
from model_server import reply_text, reply_words

from cuecard import Agent, Runner
from cuecard.models import resolve_model

Events = Iterator[dict[str, Any]]

MODELS = {
    "chat": "openai-chat:gpt-4o-mini",
    "responses": "openai:gpt-6.1-sol",
    "anthropic": "anthropic:claude-sonnet-5-6",
    "gemini": "gemini:gemini-flash-latest",
}
CASES = [(20, 100), (200, 100), (20, 1000), (200, 1000)]  # turns of history, chunks in the reply
HISTORY_CHUNKS = 100
SESSIONS, TURNS = 3, 7
SIGNATURE = "s" * 1000
INSTRUCTION = "".join(f"Rule {number}: answer with care, and briefly.\n" for number in range(100))


def chat(words: tuple[str, ...]) -> Events:
    envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    for word in words:
        choice = {"index": 0, "delta": {"content": word}, "finish_reason": None}
        yield envelope | {"choices": [choice]}
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    yield envelope | {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


def responses(words: tuple[str, ...]) -> Events:
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
    content = [{"type": "output_text", "text": "".join(words)}]
    said = {"type": "message", "id": "msg_1", "phase": "final_answer", "content": content}
    yield {"type": "response.output_item.done", "item": thought}
    for number, word in enumerate(words):
        place = {"item_id": "msg_1", "output_index": 1, "sequence_number": number}
        yield {"type": "response.output_text.delta", "delta": word, "logprobs": [], **place}
    yield {"type": "response.output_item.done", "item": said}
    response = {"status": "completed", "output": [thought, said], "usage": {"input_tokens": 1}}
    yield {"type": "response.completed", "response": response}


def anthropic(words: tuple[str, ...]) -> Events:
    thought = {"type": "thinking", "thinking": "", "signature": SIGNATURE}
    yield {"type": "message_start", "message": {"usage": {"input_tokens": 1}}}
    for index, block in enumerate([thought, {"type": "text", "text": ""}]):
        yield {"type": "content_block_start", "index": index, "content_block": block}
    for word in words:
        delta = {"type": "text_delta", "text": word}
        yield {"type": "content_block_delta", "index": 1, "delta": delta}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    yield {"type": "message_stop"}


def gemini(words: tuple[str, ...]) -> Events:
    envelope = {"usageMetadata": {"promptTokenCount": 1}, "modelVersion": "m", "responseId": "1"}
    for word in words:
        content = {"role": "model", "parts": [{"text": word}]}
        yield envelope | {"candidates": [{"content": content, "index": 0}]}
    content = {"role": "model", "parts": [{"text": "", "thoughtSignature": SIGNATURE}]}
    yield envelope | {"candidates": [{"content": content, "finishReason": "STOP"}]}


STREAMS: dict[str, Callable[[tuple[str, ...]], Events]] = {
    stream.__name__: stream for stream in (chat, responses, anthropic, gemini)
}


@cache
def reply(api: str, chunks: int) -> bytes:
    frames = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in STREAMS[api](reply_words(chunks))
    ]
    text = "".join(frames) + "data: [DONE]\n\n" * (api == "chat")
    return (text.replace("\n", "\r\n") if api == "gemini" else text).encode()


def serve(parent: Connection) -> None:
    """A path begins with the API's name, and the last user message ends with the reply's size."""

    async def answer(request: web.Request) -> web.Response:
        chunks = (await request.read()).rpartition(b"chunks=")[2].partition(b'"')[0]
        body = reply(request.match_info["api"], int(chunks))
        return web.Response(body=body, content_type="text/event-stream")

    async def run() -> None:
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{api}/{rest:.*}", answer)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        parent.send(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(run())


def look_up(order: str) -> str:
    """Find an order by its number."""
    return order


async def timed_turns(address: str, api: str, history: int, chunks: int) -> list[float]:
    """Milliseconds of CPU for each turn that follows the history, in one new session."""
    model = type(resolve_model(MODELS[api]))(MODELS[api], base_url=f"{address}/{api}")  # type: ignore[call-arg]
    runner = Runner(Agent(name="bench", instruction=INSTRUCTION, tools=[look_up], model=model))
    times = []
    for size in [HISTORY_CHUNKS] * history + [chunks] * TURNS:
        start = time.process_time()
        answer = await runner.run(f"Go on. chunks={size}", session_id="s")
        times.append((time.process_time() - start) * 1000)
        assert answer == reply_text(size)
    return times[history:]


async def measure(address: str) -> None:
    print("CPU per turn, in ms\n")
    print("| Model |", " | ".join(f"{h} turns, {c:,} chunks" for h, c in CASES), "|")
    print("|---|" + "--:|" * len(CASES))
    for api, name in MODELS.items():
        cells = []
        for case in CASES:
            times = [t for _ in range(SESSIONS) for t in await timed_turns(address, api, *case)]
            cells.append(f"{statistics.median(times):.2f}")
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    asyncio.run(measure(f"http://127.0.0.1:{ours.recv()}"))


if __name__ == "__main__":
    main()
