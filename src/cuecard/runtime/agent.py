"""An agent: an immutable definition that holds no run state."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, cast, get_args

from cuecard.core.errors import ConfigError, StateError
from cuecard.core.events import Branch
from cuecard.core.files import Location, Source
from cuecard.core.functions import MaybeAwaitable
from cuecard.core.prompts import Placement, Section
from cuecard.extensions.base import Extension, Retry
from cuecard.models.base import Model, ModelSettings
from cuecard.prompt.config import (
    BasePromptManager,
    Deps,
    InstructionProvider,
    PromptText,
    SystemPromptConfig,
)
from cuecard.prompt.template import Template
from cuecard.runtime.variables import StateField, Variable, variables_of
from cuecard.tools.base import Answers, Output, Tool, ToolContext
from cuecard.tools.function import tool

if TYPE_CHECKING:
    from typing_extensions import TypeForm

PathLike = str | os.PathLike[str]
Hook = Callable[[ToolContext[Deps]], MaybeAwaitable[object]]
InputCheck = Callable[[ToolContext[Deps], str], MaybeAwaitable[str | None]]
Guidance = str | Template | Section | Callable[[ToolContext[Deps]], MaybeAwaitable[PromptText]]
_HOOKS = ("memory", "check_input", "before_reasoning", "check_answer", "after_reasoning")


@dataclass(frozen=True, eq=False)
class Agent(Answers[Output], Generic[Deps, Output]):
    """Only `name` is required. One agent serves any number of sessions at once."""

    name: str
    instruction: (
        str | Template | Section | InstructionProvider[Deps] | SystemPromptConfig | None
    ) = None
    description: str = ""  # tells other agents when to hand over to this one
    model: str | Model | None = None
    tools: Sequence["Callable[..., Any] | Tool | AnyAgent"] = ()  # an agent here is delegated to
    sub_agents: Sequence["AnyAgent"] = ()
    _: KW_ONLY
    deps_type: type[Deps] | None = None  # of the `deps` that each run must be given
    state_type: type | None = None  # its fields are state keys; `ctx.state_as` gives them as one
    extensions: Sequence[Extension] = ()
    # The prompt
    guidance: Guidance[Deps] | Sequence[Guidance[Deps]] | None = None  # what differs or changes
    placement: Placement | None = None  # "auto", unless an agent above it has chosen another
    prompt_manager: BasePromptManager | None = None
    prompt_server: Any = None  # an MCP server for presets: a URL, a command or its JSON entry
    memory: InstructionProvider[Deps] | None = None
    variables: Mapping[str, Variable] = field(default_factory=dict)
    # Shorthand for extensions
    planning: bool = False
    staged: bool = False
    skills: Sequence[Any] = ()  # folders, or ready `Skills`
    rules: Sequence[Any] = ()  # files and folders, or ready `Rules`
    mcp_servers: Any = None  # the usual `mcpServers` mapping, or the path of a JSON file with one
    fallback_model: str | Model | None = None
    # The model and its answer
    settings: ModelSettings | None = None
    # It also takes a JSON Schema. Saying so here would keep mypy from reading `A | B` as a type.
    # From a plain default, pyright would take `Output` to be that default's type, and not `str`.
    output_type: "TypeForm[Output]" = field(default_factory=lambda: cast(Any, None))
    check_input: InputCheck[Deps] | None = None  # once a turn; it returns words to refuse with
    before_reasoning: Hook[Deps] | None = None  # each time that the agent is entered
    check_answer: (
        Callable[[ToolContext[Deps], Output], MaybeAwaitable[Output | Retry | None]] | None
    ) = None
    after_reasoning: Hook[Deps] | None = None  # after its answer
    # Routing
    auto_transfer: bool = True  # offer transfers to its children, its parent and its siblings
    entry: str | None = None  # a sub-agent that it passes straight to, calling no model itself
    sticky: bool = True  # False sends the next turn to the root; on the root, every turn
    # For the host
    welcome: str | InstructionProvider[Deps] | None = None
    error_message: str | InstructionProvider[Deps] | None = None  # shown when a turn fails
    branches: Sequence[Branch] = ()  # those that its hooks can take
    fingerprint: str = ""  # stands for what its functions will say, in the version of its prompt
    source: Source = ""  # where it was defined

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if not self.source:
            caller = sys._getframe(2)
            while caller.f_back and caller.f_globals.get("__name__") == "typing":  # Agent[...](...)
                caller = caller.f_back
            settle("source", Location.of(caller.f_code.co_filename, caller.f_lineno))
        for name in ("tools", "sub_agents", "extensions", "skills", "rules", "branches"):
            value = getattr(self, name) or ()
            single = isinstance(value, str | os.PathLike) or not hasattr(value, "__iter__")
            settle(name, (value,) if single else tuple(value))
        if isinstance(self.guidance, list):
            settle("guidance", tuple(self.guidance))
        settle("variables", MappingProxyType(self._all_variables()))
        if problem := self._problem():
            raise ConfigError(f"{self.source}: agent '{self.name}' {problem}")

    def _all_variables(self) -> dict[str, Variable]:
        own = {k: v for k, v in dict(self.variables).items() if not isinstance(v, StateField)}
        try:
            return variables_of(self.state_type) | own if self.state_type else dict(self.variables)
        except (ConfigError, StateError, TypeError, ValueError, NameError) as error:
            raise ConfigError(
                f"{self.source}: agent '{self.name}' cannot use its state_type: {error}"
            ) from None

    @cached_property
    def converted_tools(self) -> tuple["Tool | AnyAgent", ...]:
        """With each function as a `Tool`. Kept, since a web app may make a runner per request."""
        return tuple([t if isinstance(t, Tool | Agent) else tool(t) for t in self.tools])

    @property
    def guidance_items(self) -> tuple[Guidance[Deps], ...]:
        given: Any = self.guidance
        return given if isinstance(given, tuple) else (given,) if given else ()

    def _problem(self) -> str | None:
        if not isinstance(self.name, str) or not self.name.strip() or "\n" in self.name:
            return "needs a name: one line of text."
        given, texts = self.instruction, str | Template | Section
        if not (isinstance(given, texts | SystemPromptConfig | None) or callable(given)):
            return "needs a string, a function or a SystemPromptConfig as its instruction."
        if not all(isinstance(item, texts) or callable(item) for item in self.guidance_items):
            return "needs a string, a function or a list of them as its guidance."
        if self.placement not in (None, *get_args(Placement)):
            return f"needs one of {', '.join(get_args(Placement))} as its placement."
        if not all(isinstance(child, Agent) for child in self.sub_agents):
            return "has something other than an Agent in sub_agents."
        if not all(isinstance(item, Tool | Agent) or callable(item) for item in self.tools):
            return "has something other than a function, a Tool or an Agent in tools."
        if not all(isinstance(item, Extension) for item in self.extensions):
            return "has something other than an instance of Extension in extensions."
        for name in _HOOKS:
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                return f"needs a function as its {name}."
        if not (self.prompt_manager is None or hasattr(self.prompt_manager, "get_prompt")):
            return "needs a BasePromptManager as its prompt_manager."
        if not isinstance(self.settings, ModelSettings | None):
            return "needs a ModelSettings as its settings."
        if not all(isinstance(variable, Variable) for variable in self.variables.values()):
            return "needs a Variable(type, default) for each of its variables."
        if self.entry and self.entry not in {child.name for child in self.sub_agents}:
            return f"has the entry '{self.entry}', which is not one of its sub_agents."
        replaced = isinstance(given, SystemPromptConfig) and given.is_replacement
        return self.replace_conflict() if replaced and not self.prompt_manager else None

    def replace_conflict(self, *, inherited_rules: bool = False) -> str | None:
        """Why this agent cannot have its whole prompt replaced, if it cannot."""
        needs = [
            n for n in ("planning", "rules", "skills", "memory", "guidance") if getattr(self, n)
        ]
        if not (needs or inherited_rules):
            return None
        return (
            f"replaces its whole prompt, which leaves no place for "
            f"{', '.join(needs) or 'the rules of the agents above it'}. "
            "Use SystemPromptConfig(preset='minimal', append=...) instead."
        )


AnyAgent = Agent[Any, Any]
