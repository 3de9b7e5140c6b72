"""The coding agent, built from public parts."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuecard.coding.editing import edit_tools
from cuecard.coding.project import Project
from cuecard.coding.shell import describe_command, shell_tool
from cuecard.context.mcp import McpServers
from cuecard.context.rules import Rules
from cuecard.context.skills import Skills
from cuecard.core.events import ApprovalEvent
from cuecard.core.files import Location
from cuecard.extensions.planning import Planning
from cuecard.prompt.config import SystemPromptConfig
from cuecard.runtime.agent import Agent, AnyAgent
from cuecard.tools.base import Tool

__all__ = ["approval_scope", "coding_agent"]


def coding_agent(
    root: str | os.PathLike[str] = ".", *, base: AnyAgent | None = None, mcp_servers: Any = None
) -> AnyAgent:
    """An agent that plans, and works on the project at `root` under its rules and skills.

    Edits, commands, private files and the tools of `mcp_servers` need approval. `base` is an
    agent to build on.
    """
    project = Project(root)
    base = base or Agent("code", source=Location("cuecard/coding/__init__.py"))
    text = Path(__file__).with_name("instruction.md").read_text(encoding="utf-8").strip()
    lines = tuple(range(1, text.count("\n") + 2))
    source = Location("cuecard/coding/instruction.md", 1)
    servers = mcp_servers and McpServers(mcp_servers, confirm=True, prefix=True)
    plans = base.staged or any(isinstance(extension, Planning) for extension in base.extensions)
    tools = [*project.tools(), *edit_tools(project), shell_tool(project.root)]
    # An agent file can list some of these, and a reviewer that only reads must stay so.
    ours = {(tool.name, tool.source) for tool in tools}
    has_chosen = any(isinstance(t, Tool) and (t.name, t.source) in ours for t in base.tools)
    return replace(
        base,
        instruction=base.instruction or SystemPromptConfig(append=text, source=source, lines=lines),
        tools=base.tools if has_chosen else [*tools, *base.tools],
        planning=False,
        extensions=[*base.extensions, *([] if plans else [Planning(read_first=True)])],
        rules=[Rules.of_project(project.root), *base.rules],
        skills=[*base.skills, Skills.of_project(project.root)],
        mcp_servers=servers or base.mcp_servers,
    )


def approval_scope(approval: ApprovalEvent, root: str | os.PathLike[str] = ".") -> str:
    """What "always allow" covers for this call: the calls that give the same words."""
    project, arguments = Project(root), json.loads(approval.arguments)
    if approval.name == "shell":
        return describe_command(arguments)
    edits = approval.name in ("write_file", "edit_file")
    if not (edits or approval.name in ("read_file", "list_files", "search")):
        return approval.name
    target = project.locate(path := arguments.get("path", "."))
    # A change to an ignore file decides which other files are private.
    if edits and not project.why_private(path) and target.name.lower() != ".gitignore":
        return "edits to files that are not private"
    return f"{'changing' if edits else 'reading'} {project.name(target)}"
