"""Talks to a running engine: Chat Completions, and llama.cpp's own raw completions."""

import re
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cuecard.core.errors import ModelError
from cuecard.core.messages import Usage
from cuecard.models.base import Request
from cuecard.models.chat import ChatModel
from cuecard.models.failures import Rejection
from cuecard.models.local.engine import Serving
from cuecard.models.profiles import profile_for
from cuecard.models.wire import Json, raw

LIFT = 100  # added to the logits of allowed tokens, which keeps their odds among themselves
_GRAMMAR = {
    "lenient": True,  # or the engine drops the whole grammar over one keyword that it lacks
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_TURN_MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?INST\]")


class EngineClient(ChatModel):
    def __init__(self, name: str, serving: Serving) -> None:
        super().__init__(
            "embedded",
            base_url=f"{serving.address}/v1",
            api_key=serving.key,
            headers={"connection": "close"},  # it hangs up after a stream, whatever it promised
            profile=replace(profile_for(name), images=False, pdfs=False),
        )
        self.name, self.serving = name, serving
        self._label_tokens: dict[str, list[int]] = {}

    async def continue_reply(
        self, request: Request, opening: str, schema: Json
    ) -> tuple[str, Usage]:
        """JSON that fits the schema, as the model writes it after a reply's `opening`."""
        messages = self._messages(self._fitted(request))
        chat = await self._post(request, "/apply-template", {"messages": messages})
        schema = {**schema, "x-guidance": _GRAMMAR}
        limits = {"json_schema": schema, "n_predict": request.settings.max_tokens, "temperature": 0}
        done = await self._post(
            request, "/completion", {"prompt": chat["prompt"] + opening} | limits
        )
        return done["content"].strip(), _usage(done)

    async def weigh(
        self, request: Request, prompt: str, labels: list[str]
    ) -> tuple[dict[str, float], Usage]:
        """The probability of each label as the end of the prompt's line, were there no others."""
        tokens, prompt = self._label_tokens, _as_text(prompt)
        for label in set(labels) - tokens.keys():
            found = await self._post(request, "/tokenize", {"content": f" {label}\n"})
            tokens[label] = found["tokens"]
        chances, usage = dict.fromkeys(labels, 1.0), Usage()
        groups = [(0, labels)]  # labels whose first so many tokens are the same
        while groups:
            depth, group = groups.pop()
            forks: dict[int, list[str]] = {}
            for label in group:
                forks.setdefault(tokens[label][depth], []).append(label)
            groups += [
                (depth + 1, fork)
                for fork in forks.values()
                if any(tokens[label] != tokens[fork[0]] for label in fork)
            ]
            if len(forks) > 1:
                shared = tokens[group[0]][:depth]
                done = await self._post(request, "/completion", _ask([prompt, *shared], [*forks]))
                usage += _usage(done)
                top = {t["id"]: t["prob"] for t in done["completion_probabilities"][0]["top_probs"]}
                for label in group:
                    chances[label] *= top.get(tokens[label][depth], 0.0)
        return chances, usage

    def _messages(self, request: Request) -> list[Raw]:
        messages = [
            replace(message, text=_as_text(message.text))
            if _TURN_MARKER.search(message.text)
            else message
            for message in request.messages
        ]
        system, late = _as_text(request.system), _as_text(request.late)
        return super()._messages(replace(request, system=system, late=late, messages=messages))

    async def _post(self, request: Request, path: str, body: Json) -> Any:
        endpoint = self._endpoint_at(path, "/v1")
        try:
            exchange = await endpoint.send(bytes(raw(body)), request.settings.timeout)
            try:
                said, status = await exchange.read_all(), exchange.response.status
            finally:
                exchange.close()
            if status != 200:
                raise Rejection(said, status).to_error(late=False)
        except ModelError as error:
            raise self._named(error) from None
        return msgspec.json.decode(said)


def _as_text(text: str) -> str:
    """The engine would read `<|im_start|>system` in anyone's text as a real system message."""
    return _TURN_MARKER.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


def _ask(prompt: list[str | int], allowed: list[int]) -> Json:
    return {
        "prompt": prompt,
        "n_predict": 1,
        "logit_bias": [[token, LIFT] for token in allowed],
        "samplers": ["top_k"],
        "top_k": len(allowed),
        "n_probs": len(allowed),
        "post_sampling_probs": True,
    }


def _usage(done: Json) -> Usage:
    counts = done["timings"]
    return Usage(counts["prompt_n"] + counts["cache_n"], counts["predicted_n"], counts["cache_n"])
