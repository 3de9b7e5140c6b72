"""The coding agent, built from public parts."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuecard.coding.editing import edit_tools
from cuecard.coding.project import Project
from cuecard.coding.shell import shell_tool
from cuecard.context.mcp import McpServers
from cuecard.context.rules import Rules
from cuecard.context.skills import Skills
from cuecard.prompt.config import SystemPromptConfig
from cuecard.runtime.agent import Agent

__all__ = ["coding_agent"]


def coding_agent(
    root: str | os.PathLike[str] = ".", *, base: Agent | None = None, mcp_servers: Any = None
) -> Agent:
    """An agent that plans, and works on the project at `root` under its rules and skills.

    Edits, commands and the tools of `mcp_servers` need approval. `base` is an agent to build on.
    """
    project, base = Project(root), base or Agent("code", source="cuecard/coding/__init__.py")
    text = Path(__file__).with_name("instruction.md").read_text(encoding="utf-8").strip()
    own = SystemPromptConfig(append=text, source="cuecard/coding/instruction.md:1")
    servers = mcp_servers and McpServers(mcp_servers, confirm=True, prefix=True)
    return replace(
        base,
        instruction=base.instruction or own,
        tools=[*project.tools(), *edit_tools(project), shell_tool(project.root), *base.tools],
        planning=True,
        rules=[Rules.of_project(project.root), *base.rules],
        skills=[*base.skills, Skills.of_project(project.root)],
        mcp_servers=servers or base.mcp_servers,
    )
