"""Run LLM agents on a system prompt that you can see, test and keep cached."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.core.errors import CuecardError as CuecardError
    from cuecard.core.errors import ToolError as ToolError
    from cuecard.core.events import Event as Event
    from cuecard.core.prompts import Prompt as Prompt
    from cuecard.core.prompts import Section as Section
    from cuecard.loaders import load_agent as load_agent
    from cuecard.models.base import Model as Model
    from cuecard.models.base import ModelSettings as ModelSettings
    from cuecard.prompt.config import BasePromptManager as BasePromptManager
    from cuecard.prompt.config import InstructionProvider as InstructionProvider
    from cuecard.prompt.config import ReadonlyContext as ReadonlyContext
    from cuecard.prompt.config import SystemPromptConfig as SystemPromptConfig
    from cuecard.prompt.config import SystemPromptPreset as SystemPromptPreset
    from cuecard.prompt.presets import build_system_prompt as build_system_prompt
    from cuecard.prompt.template import inject_session_state as inject_session_state
    from cuecard.runtime.agent import Agent as Agent
    from cuecard.runtime.agent import Retry as Retry
    from cuecard.runtime.agent import Variable as Variable
    from cuecard.runtime.query import AgentOptions as AgentOptions
    from cuecard.runtime.query import query as query
    from cuecard.runtime.routing import delegate_to as delegate_to
    from cuecard.runtime.routing import transfer_to as transfer_to
    from cuecard.runtime.runner import ApprovalRequiredError as ApprovalRequiredError
    from cuecard.runtime.runner import Runner as Runner
    from cuecard.tools.base import Tool as Tool
    from cuecard.tools.base import ToolContext as ToolContext
    from cuecard.tools.function import tool as tool

else:
    _HOMES = {
        "core.errors": "CuecardError ToolError",
        "core.events": "Event",
        "core.prompts": "Prompt Section",
        "loaders": "load_agent",
        "models.base": "Model ModelSettings",
        "prompt.config": "BasePromptManager InstructionProvider ReadonlyContext "
        "SystemPromptConfig SystemPromptPreset",
        "prompt.presets": "build_system_prompt",
        "prompt.template": "inject_session_state",
        "runtime.agent": "Agent Retry Variable",
        "runtime.query": "AgentOptions query",
        "runtime.routing": "delegate_to transfer_to",
        "runtime.runner": "ApprovalRequiredError Runner",
        "tools.base": "Tool ToolContext",
        "tools.function": "tool",
    }
    __all__ = sorted(" ".join(_HOMES.values()).split())
    __getattr__ = lazy_names(__name__, _HOMES)

    def __dir__() -> list[str]:
        return __all__
