"""What joins a prompt from outside the agent: rules, skills, files and MCP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cuecard.context.folders import FolderPromptManager as FolderPromptManager
    from cuecard.context.mcp import McpError as McpError
    from cuecard.context.mcp import McpPromptManager as McpPromptManager
    from cuecard.context.mcp import McpServers as McpServers
    from cuecard.context.rules import Rules as Rules
    from cuecard.context.skills import Skills as Skills
else:
    _HOMES = {
        "FolderPromptManager": "folders",
        "McpError": "mcp",
        "McpPromptManager": "mcp",
        "McpServers": "mcp",
        "Rules": "rules",
        "Skills": "skills",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
