"""Run LLM agents on a system prompt that you can see, test and keep cached."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.core.errors import CuecardError as CuecardError
    from cuecard.core.errors import ToolError as ToolError
    from cuecard.core.events import Event as Event
    from cuecard.core.files import Location as Location
    from cuecard.core.messages import Image as Image
    from cuecard.core.messages import Pdf as Pdf
    from cuecard.core.prompts import Prompt as Prompt
    from cuecard.core.prompts import Section as Section
    from cuecard.engine import PromptEngine as PromptEngine
    from cuecard.evals.comparing import compare as compare
    from cuecard.evals.trimming import trim as trim
    from cuecard.extensions.base import Extension as Extension
    from cuecard.extensions.base import ModelCall as ModelCall
    from cuecard.extensions.base import NotYet as NotYet
    from cuecard.extensions.base import Parts as Parts
    from cuecard.extensions.base import Retry as Retry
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
    from cuecard.runtime.query import AgentOptions as AgentOptions
    from cuecard.runtime.query import query as query
    from cuecard.runtime.results import TurnResult as TurnResult
    from cuecard.runtime.routing import delegate_to as delegate_to
    from cuecard.runtime.routing import transfer_to as transfer_to
    from cuecard.runtime.runner import ApprovalRequiredError as ApprovalRequiredError
    from cuecard.runtime.runner import Runner as Runner
    from cuecard.runtime.variables import Variable as Variable
    from cuecard.tools.base import Denial as Denial
    from cuecard.tools.base import Tool as Tool
    from cuecard.tools.base import ToolContext as ToolContext
    from cuecard.tools.base import ToolOutput as ToolOutput
    from cuecard.tools.function import tool as tool

else:
    _HOMES = {
        "core.errors": "CuecardError ToolError",
        "core.events": "Event",
        "core.files": "Location",
        "core.messages": "Image Pdf",
        "extensions.base": "Extension ModelCall NotYet Parts Retry",
        "runtime.results": "TurnResult",
        "core.prompts": "Prompt Section",
        "engine": "PromptEngine",
        "evals.comparing": "compare",
        "evals.trimming": "trim",
        "loaders": "load_agent",
        "models.base": "Model ModelSettings",
        "prompt.config": "BasePromptManager InstructionProvider ReadonlyContext "
        "SystemPromptConfig SystemPromptPreset",
        "prompt.presets": "build_system_prompt",
        "prompt.template": "inject_session_state",
        "runtime.agent": "Agent",
        "runtime.variables": "Variable",
        "runtime.query": "AgentOptions query",
        "runtime.routing": "delegate_to transfer_to",
        "runtime.runner": "ApprovalRequiredError Runner",
        "tools.base": "Denial Tool ToolContext ToolOutput",
        "tools.function": "tool",
    }
    __all__ = sorted(" ".join(_HOMES.values()).split())
    __getattr__ = lazy_names(__name__, _HOMES)

    def __dir__() -> list[str]:
        return __all__
