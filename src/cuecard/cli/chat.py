"""`cuecard chat`: turns, one after another."""

from typing import TYPE_CHECKING

import click

from cuecard.cli.attach import Attachable, conversation_for
from cuecard.cli.options import Options, shared_options

if TYPE_CHECKING:
    from cuecard.cli.conversation import Conversation


@click.command("chat", cls=Attachable)
@shared_options()
def command(options: Options) -> None:
    """Talk with an agent. Type /help for the commands.

    With piped input, each line is one message.
    """
    run_chat(conversation_for(options), options)


def run_chat(conversation: "Conversation", options: Options) -> None:
    """Chat until the user leaves, as `--json` and `--yes` say."""
    from cuecard.cli.chatting import Chat
    from cuecard.cli.view import open_view

    Chat(open_view(conversation, yes=options.yes, json=options.json, chatting=True)).run()
