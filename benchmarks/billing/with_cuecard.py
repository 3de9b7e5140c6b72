"""Cuecard, with the value in the instruction, last or first, and in `guidance`.

The first four forms have default settings, and "script" is the topics as an Agent Script file.
The others choose a placement. The last three also leave out the preset's text, which no other
framework sends.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

from cuecard import Agent, ModelSettings, Runner, SystemPromptConfig, load_agent
from cuecard.extensions.base import Extension
from cuecard.models import AnthropicModel, GeminiModel, ResponsesModel

from . import workloads
from .workloads import MODELS, POLICY, TOOLS, TOPICS, lookup, now

FORMS = [
    "instruction",
    "instruction-first",
    "guidance",
    "script",
    "script-late",
    "auto",
    "late",
    "user",
]
DEFAULT_FORMS = FORMS[:4]
_TOPIC = """
topic {name}:
    description: "The {name} topic."
    actions:
        lookup:
            description: "Look up a record."
            inputs:
                key: string
                    is_required: True
            outputs:
                record: string
            target: "flow://lookup"
    reasoning:
        instructions: ->
            | {text}
        actions:
            lookup: @actions.lookup
                with key = ...
"""


def _script():
    policy = "".join(f"        {line}\n" for line in POLICY.split("\n"))
    routes = "".join(f"            go_{t}: @utils.transition to @topic.{t}\n" for t in TOPICS)
    text = (
        f'system:\n    instructions: |\n{policy}\nconfig:\n    developer_name: "desk"\n\n'
        'start_agent router:\n    description: "Chooses a topic."\n    reasoning:\n'
        f"        instructions: ->\n            | {workloads.CHOOSE}\n        actions:\n{routes}"
    )
    text += "".join(_TOPIC.format(name=name, text=topic) for name, topic in TOPICS.items())
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "desk.agent")).write_text(text)
        return load_agent(path, actions={"lookup": lambda key: {"record": lookup(key)}})


class _KeepValue(Extension):
    """Puts in the state what the tools, which every framework shares, have changed."""

    async def wrap_tool(self, ctx, tool, arguments, proceed):
        result = await proceed(tool, arguments, ctx)
        ctx.state["value"] = now.value
        return result


def _agent(form, long):
    if form.startswith("script"):
        return replace(_script(), placement="late" if form == "script-late" else None)
    options = {"tools": TOOLS, "settings": ModelSettings(cache="long") if long else None}
    if form.startswith("instruction"):
        text = f"{POLICY}\n{{value}}" if form == "instruction" else f"{{value}}\n{POLICY}"
        return Agent("desk", text, **options)
    if form == "guidance":
        return Agent("desk", POLICY, guidance="{value}", **options)
    bare = SystemPromptConfig(preset="minimal", append=POLICY)
    return Agent("desk", bare, guidance="{value}", placement=form, **options)


def start(form, name, url, long):
    refuses_late = name in ("claude-sonnet-4-6", "gemini-3.8-flash")
    if (long and form in DEFAULT_FORMS) or (form.endswith("late") and refuses_late):
        return None
    kind, url = {
        "openai": (ResponsesModel, f"{url}/v1"),
        "anthropic": (AnthropicModel, url),
        "google": (GeminiModel, url),
    }[MODELS[name]]
    model = kind(name, base_url=url, api_key="none")
    runner = Runner(
        _agent(form, long), model=model, extensions=[] if "script" in form else [_KeepValue()]
    )

    def open_session():
        session = uuid4().hex

        async def turn(text):
            state = {} if "script" in form else {"value": now.value}
            with patch("time.time", lambda: now.time):
                await runner.run(text, session_id=session, state=state)

        return turn

    return open_session
