"""What joins a prompt from outside the agent: rules, skills, files and MCP."""

from typing import TYPE_CHECKING

from cuecard.core.lazy import lazy_names

if TYPE_CHECKING:
    from cuecard.context.folders import FolderPromptManager as FolderPromptManager
    from cuecard.context.mcp import McpError as McpError
    from cuecard.context.mcp import McpPromptManager as McpPromptManager
    from cuecard.context.mcp import McpServers as McpServers
    from cuecard.context.rules import Rules as Rules
    from cuecard.context.skills import Skills as Skills
else:
    _HOMES = {
        "folders": "FolderPromptManager",
        "mcp": "McpError McpPromptManager McpServers",
        "rules": "Rules",
        "skills": "Skills",
    }
    __all__ = " ".join(_HOMES.values()).split()
    __getattr__ = lazy_names(__name__, _HOMES)
