"""`cuecard code`: the coding agent, on the project in the working folder."""

import os
from collections.abc import Sequence
from dataclasses import replace

import click

from cuecard.cli.chat import Chat
from cuecard.cli.options import Options, shared_options
from cuecard.cli.run import print_answer, read_prompt
from cuecard.cli.terminal import note

MAX_STEPS = 300  # a plan is updated between calls, so a task takes two steps for each action


@click.command("code")
@click.argument("prompt", nargs=-1)
@shared_options(without=("actions", "mock_actions", "planning"))
def command(prompt: Sequence[str], options: Options) -> None:
    """Work on the project in this folder: chat, or carry out PROMPT.

    Edits, commands and private files need your approval. With no terminal they are denied, unless
    --yes is given. An --agent gets the coding tools besides its own.

    \b
      cuecard code "Add a --verbose flag, and test it"
    """
    from cuecard.coding import approval_scope, coding_agent

    text = read_prompt(prompt) if prompt else None
    if not options.mcp_config and os.path.exists(".mcp.json"):
        note("This project's .mcp.json is not used. If you trust it, add --mcp-config .mcp.json")
    base = options.load() if options.agent else None
    agent = coding_agent(base=base, mcp_servers=options.mcp_config)
    if base:  # which has what these flags add
        options = replace(options, agent=None, skills=(), rules=())
    options = replace(options, mcp_config=None)
    # The folder is in the name, so that --continue stays with this project.
    conversation = options.conversation(agent, app_name=f"code:{os.getcwd()}", max_steps=MAX_STEPS)
    view = options.view(conversation, chatting=text is None, scope=approval_scope)
    if text is None:
        Chat(view).run()
    else:
        print_answer(view, text)
