"""`cuecard schema`: the JSON Schema of a file format."""

import click

from cuecard.cli.terminal import print_json


@click.command("schema")
@click.argument("kind", type=click.Choice(["agent", "scenario"], case_sensitive=False))
def command(kind: str) -> None:
    """Print the JSON Schema of agent files or of scenario files, for an editor.

    \b
      cuecard schema agent > agent.schema.json
    """
    from cuecard.loaders import agent_schema
    from cuecard.testing import scenario_schema

    print_json(agent_schema() if kind == "agent" else scenario_schema())
