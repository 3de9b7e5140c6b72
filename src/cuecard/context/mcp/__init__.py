"""Tools and prompts from MCP servers. The official SDK is imported when one is first contacted."""

from cuecard.context.mcp.connection import McpError, disconnect
from cuecard.context.mcp.prompts import McpPromptManager, McpPrompts
from cuecard.context.mcp.tools import McpServers

__all__ = ["McpError", "McpPromptManager", "McpPrompts", "McpServers", "disconnect"]
