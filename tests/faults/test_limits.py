"""Files past the stated limits are refused, within a cap on memory and processor time."""

import resource
import sys

import pytest

from tests.faults.helpers import failed
from tests.loopback import cuecard


def doubling(first, form):
    lines = [f"  a{n}: &a{n} {form.replace('@', f'*a{n - 1}')}" for n in range(1, 40)]
    return "\n".join(["variables:", f"  a0: &a0 {first}", *lines])


PAST = {
    "aliases.yaml": (lambda: doubling("[x]", "[@, @]"), "500,000 values"),
    "merges.yaml": (lambda: doubling("{type: any}", "{<<: [@, @]}"), "500,000 values"),
    "text.yaml": (lambda: doubling("x" * 2**20, "[@, @]"), "64 MiB"),
    "flow.yaml": (lambda: "[" * 10**6, "64 deep"),
    "block.yaml": (lambda: "- " * 10**6, "64 deep"),
    "command.yaml": (lambda: "prompt_server: " + "x" * 10**7, "32,000 characters"),
    "nul.yaml": (lambda: 'tools: ["a\\0.py:f"]', "NUL"),
    "large.md": (lambda: "x" * 17 * 2**20, "16 MiB"),
    "long.agent": (lambda: "#\n" * 600_000, "500,000 lines"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (256 * 2**20, 256 * 2**20))


@pytest.mark.parametrize("name", PAST)
def test_a_file_past_a_limit(write, name):
    text, cause = PAST[name]
    failed(cuecard("check", write(name, text()), preexec_fn=cap), f"{name}:", cause)


@pytest.mark.parametrize("inline", [0, 30])
def test_agents_nested_too_deeply(write, inline):
    for n in range(40):
        opening = "".join(f"{{name: a{n}_{level}, sub_agents: [" for level in range(inline))
        write(f"a{n}.yaml", f"sub_agents: [{opening}a{n + 1}.yaml{']}' * inline}]")
    failed(cuecard("check", "a0.yaml", preexec_fn=cap), "nested over 32 deep")
