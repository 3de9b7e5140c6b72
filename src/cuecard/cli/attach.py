"""`--attach [URL]`: the flag with which `run` and `chat` use a running server."""

import re
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cuecard.cli.options import Options

if TYPE_CHECKING:
    from cuecard.cli.conversation import Conversation

_ADDRESS = re.compile(r"https?://\S+|(localhost|[\w-]+(\.[\w-]+)+|\[[\da-f:]+\]):\d+/?", re.I)
_TRAVELS = {"state", "session", "resume", "user", "append_system_prompt", "files", "yes", "json"}


class Attachable(click.Command):
    """A command with `--attach`, which takes the next word only if that is an address."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        flag = click.Option(
            ["--attach"],
            metavar="[URL]",
            expose_value=False,
            callback=lambda context, _, url: context.meta.update(attach=url),
            help="Use a running `cuecard serve`, by default the one on this machine.",
        )
        self.params.append(flag)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index, (word, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
            if (
                word == "--attach"
                and "--" not in args[:index]
                and not _ADDRESS.fullmatch(following)
            ):
                args[index] = "--attach="
        return super().parse_args(ctx, args)


def conversation_for(options: Options) -> "Conversation":
    """On the server that `--attach` names, or else in this process."""
    context = click.get_current_context()
    if (url := context.meta.get("attach")) is None:
        return options.conversation()
    for flag in context.command.params:
        name = flag.name or ""
        given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if given and name in vars(options) and name not in _TRAVELS:
            raise click.UsageError(f"With --attach, give {flag.opts[-1]} to `cuecard serve`.")

    from cuecard.server.client import connect
    from cuecard.server.remote import RemoteConversation

    return RemoteConversation(
        connect(url),
        options.session,
        resume=options.resume,
        user_id=options.user,
        state=options.state,
        files=options.files,
        suffix=options.append_system_prompt,
    )
