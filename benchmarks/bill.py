"""Price the real requests of Cuecard and other frameworks by each provider's cache rules.

    python bill.py setup                 # the only step that uses the network; needs uv
    python bill.py measure               # every client, or those named with --clients
    python bill.py report

Each client plays five workloads on four models against a stand-in provider on loopback, in its own
environment, in its plain form and in each form that it documents for caching. `billing/` holds the
workloads, the rules and the clients. Only input is priced, at the prices of `genai-prices`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from billing.workloads import MODELS, WORKLOADS
from compare import ENVS, HERE, QUIET
from genai_prices import Usage, calc_price

FRAMEWORKS = ["pydantic_ai", "adk", "langchain", "openai_agents", "agno"]
CLIENTS = ["ideal", "cuecard", *FRAMEWORKS]
Rows = list[dict[str, Any]]


def python_of(client: str) -> Path:
    own = client not in FRAMEWORKS
    return Path(sys.executable) if own else ENVS / f"bill_{client}" / "bin" / "python"


def setup(client: str) -> None:
    python, script = python_of(client), HERE / "billing" / f"with_{client}.py"
    subprocess.run(["uv", "venv", "-q", "--allow-existing", python.parents[1]], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", python, "-r", script], check=True)


def measure(client: str) -> Rows:
    with tempfile.TemporaryDirectory() as home:
        paths = [HERE] if client in FRAMEWORKS else [HERE, HERE.parent / "src"]
        env = QUIET | {"HOME": home, "PATH": os.defpath, "GOOGLE_API_KEY": "none"}
        env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        # tiktoken downloads its vocabulary unless pointed at a copy; LiteLLM ships one.
        for copy in python_of(client).parents[1].glob("lib/*/site-packages/litellm/*/tokenizers"):
            env["TIKTOKEN_CACHE_DIR"] = str(copy)
        command = [python_of(client), "-m", "billing.play", client]
        output = subprocess.run(command, cwd=home, env=env, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in output.stdout.splitlines() if line.startswith(b'{"form"')]


def dollars(model: str, tokens: dict[str, int], cached: bool = True) -> float:
    def rate(
        **kinds: int,
    ) -> float:  # priced in small lots, since a long request costs more a token
        usage = Usage(input_tokens=1000, **kinds)
        return float(calc_price(usage, model, provider_id=MODELS[model]).total_price) / 1000

    read, write, long = (tokens.get(kind, 0) * cached for kind in ("read", "write", "long_write"))
    return (
        (tokens["input"] - read - write + long) * rate()  # the longer lifetime costs double
        + read * rate(cache_read_tokens=1000)
        + write * rate(cache_write_tokens=1000)
    )


def cheapest(rows: Rows, model: str, *forms: str, cached: bool = True) -> list[float | None]:
    """For each workload, the least that any of these forms cost; with none named, any form."""
    fitting = [row for row in rows if row["model"] == model and (not forms or row["form"] in forms)]
    return [
        min(
            [dollars(model, r["tokens"], cached) for r in fitting if r["workload"] == name],
            default=None,
        )
        for name in WORKLOADS
    ]


def report(results: dict[str, Rows]) -> None:
    ours = results["cuecard"]
    for model in MODELS:
        table = {
            "The least possible": cheapest(results["ideal"], model),
            "No caching": cheapest(ours, model, "instruction", cached=False),
            "Cuecard, value first in the instruction": cheapest(ours, model, "instruction-first"),
            "Cuecard, value last in the instruction": cheapest(ours, model, "instruction"),
            "Cuecard, Agent Script": cheapest(ours, model, "script"),
            "Cuecard, Agent Script at its best": cheapest(ours, model, "script", "script-late"),
            "Cuecard, `guidance`": cheapest(ours, model, "guidance"),
            "Cuecard, `guidance` at its best": cheapest(ours, model, "auto", "late", "user"),
        }
        # A form that keeps the current value from the model has not done the same work.
        theirs = {
            client: [row for row in results.get(client, ()) if not row["tokens"]["stale"]]
            for client in FRAMEWORKS
        }
        everyone = [row for rows in theirs.values() for row in rows]
        for client, rows in {"The cheapest other": everyone, **theirs}.items():
            table[f"{client}, plain"] = cheapest(rows, model, "plain")
            table[f"{client}, best"] = cheapest(rows, model)
        print(f"\n| {model}, US cents |", " | ".join(WORKLOADS), "| all |")
        print("|---|" + "---:|" * (len(WORKLOADS) + 1))
        for name, costs in table.items():
            total = None if None in costs else sum(filter(None, costs))
            cells = [f"{100 * cost:.2f}" if cost else "" for cost in [*costs, total]]
            print(f"| {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="+", choices=["setup", "measure", "report"])
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--results", type=Path, default=Path("bill.json"))
    args = parser.parse_args()

    def saved() -> dict[str, Rows]:
        return json.loads(args.results.read_text()) if args.results.exists() else {}

    for client in args.clients:
        if "setup" in args.steps and client in FRAMEWORKS:
            setup(client)
        if "measure" in args.steps:
            rows = measure(client)
            args.results.write_text(json.dumps(saved() | {client: rows}) + "\n")
    if "report" in args.steps:
        report(saved())


if __name__ == "__main__":
    main()
