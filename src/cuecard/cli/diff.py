"""`cuecard diff`: what an edit does to each topic's prompt."""

import sys
from typing import TYPE_CHECKING

import click

from cuecard.cli.options import Options, shared_options
from cuecard.cli.terminal import echo, print_json, styled

if TYPE_CHECKING:
    from cuecard.testing.diff import TopicDiff


@click.command("diff")
@click.argument(
    "versions", nargs=-1, required=True, metavar="[OLD] NEW", type=click.Path(readable=False)
)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything differs.")
@shared_options("state", "deps", "json")
def command(versions: tuple[str, ...], exit_code: bool, options: Options) -> None:
    """Show what each topic is told differently, in tokens too, and what the cache loses.

    It covers the prompt, the tools, the answer's schema, the model and its settings.

    Each of OLD and NEW is an agent file, or REVISION:FILE in git. OLD can also be just a
    revision, and is HEAD if left out. No model is called.

    \b
      cuecard diff agent.yaml
      cuecard diff main agent.yaml
      cuecard diff old.agent new.agent --state tier=gold
    """
    from cuecard.testing.diff import diff_agents

    if len(versions) > 2:
        raise click.UsageError("Give two versions at most.")
    old, new = ("HEAD", *versions)[-2:]
    topics = diff_agents(old, new, dict(options.state), options.deps)
    changed = [topic for topic in topics if topic.status != "same"]
    if options.json:
        print_json(topics)
    else:
        for topic in changed:
            _print(topic)
        same = ", ".join([_title(topic) for topic in topics if topic.status == "same"])
        if same:
            echo(styled(f"Unchanged: {same}" if changed else "No prompt changed.", dim=True))
    sys.exit(int(exit_code and bool(changed)))


def _title(topic: "TopicDiff") -> str:
    return topic.topic if topic.phase == "reason" else f"{topic.topic}/{topic.phase}"


def _print(topic: "TopicDiff") -> None:
    from cuecard.cli.draw_changes import draw_change

    before, after = topic.tokens_before, topic.tokens_after
    size = f"  {topic.status}, about {before:,} -> {after:,} tokens ({after - before:+,})"
    echo(styled(_title(topic), bold=True) + styled(size, dim=True))
    section = None
    for change in topic.changes:
        if change.section != section:
            section = change.section
            echo(styled(f"  [{section}]", fg="cyan"))
        echo(f"  {draw_change(change)}")
    if topic.status == "changed":
        if not topic.changes:
            echo("  Only blank lines differ.")
        kept = f"after about {topic.tokens_cached:,} tokens" if topic.tokens_cached else "entirely"
        verdict = f"is lost {kept}" if topic.cache_lost else "is kept"
        echo(styled(f"  The cached prefix {verdict}.", fg="yellow" if topic.cache_lost else None))
    echo()
