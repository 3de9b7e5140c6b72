"""Checks a request body against the types of its maker's own SDK. An unknown key fails."""

import json
from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


@cache
def _fields(typed_dict):
    hints = get_type_hints(typed_dict, include_extras=True)
    required = {name for name, hint in hints.items() if get_origin(hint) is Required}
    return get_type_hints(typed_dict), required


def problem(value, hint, at="body"):
    """What is wrong with `value` as a `hint`, or None."""
    origin, inner = get_origin(hint), get_args(hint)
    if hint in (Any, object):
        return None
    if origin in (Union, UnionType):
        found = []
        for option in inner:
            if not (wrong := problem(value, option, at)):
                return None
            found.append(wrong)
        return max(found, key=lambda wrong: wrong.partition(" ")[0].count("."))
    if origin is Literal:
        return None if value in inner else f"{at} is not one of {inner}"
    if is_typeddict(hint) and isinstance(value, dict):
        fields, required = _fields(hint)
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{at} has unknown or missing keys {wrong} for {hint.__name__}"
        return _first(problem(v, fields[k], f"{at}.{k}") for k, v in value.items())
    if origin is dict and isinstance(value, dict):
        return _first(problem(v, inner[1], f"{at}.{k}") for k, v in value.items())
    if origin not in (None, dict) and isinstance(value, list):
        assert origin in (list, Iterable) or "Sequence" in origin.__name__, origin
        return _first(problem(v, inner[0], f"{at}.{i}") for i, v in enumerate(value))
    if hint in (str, int, float, bool, NoneType) and type(value) in (hint, hint is float and int):
        return None
    return f"{at} is not {hint}"


def _first(problems):
    return next(filter(None, problems), None)


def check(api, body):
    if api == "gemini":
        return _check_gemini(body)
    if api == "chat":
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsStreaming as Params,
        )
    elif api == "responses":
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsStreaming as Params,
        )
    else:
        from anthropic.types.beta.message_create_params import (
            MessageCreateParamsStreaming as Params,
        )
    assert not (wrong := problem(body, Params)), wrong
    return None


def _check_gemini(body):
    from google.genai import types

    models = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
    }
    for key, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            models[key].model_validate_json(json.dumps(item))
