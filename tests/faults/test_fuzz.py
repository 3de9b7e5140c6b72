"""However an agent file is mangled, `check` reports on it and does not crash."""

import random
import re

from cuecard.loaders import check_file

TOOLS = """
    from cuecard import Agent, tool

    def f(a: int): ...

    number, agent, made = 3, Agent("other"), tool(f)
"""
WHOLE = """
name: a
instruction: {preset: minimal, append: "Hi {y}"}
tools:
  - t.py:f
  - function: t.py:f
    name: g
  - {function: t.py:agent, name: h, confirm: user, timeout: 3, when: t.py:f}
  - {function: t.py:made, name: i, paths: [a]}
variables: {y: &v {type: integer, default: 3}, z: {<<: *v}}
settings: {temperature: 1, stop: [a], extra: {a: [1]}}
output_type: {type: object, properties: {a: {type: string}}}
mcp_servers: {m: {command: unused, args: [a], env: {A: b}}, n: "unused too"}
sub_agents: [{name: b, description: d, model: "ollama:x"}]
entry: b
"""
SCRAPS = ["", "~", '""', "[]", "{}", "[null]", "{a: null}", "-1", "1e999", "true", "*v", "!", "|"]
SCRAPS += ['"\\0"', "t.py:number", "t.py:agent", "t.py:made", "{type: 3}", "\n", ": ", "{", "]"]


def test_mangled_yaml(write):
    write("t.py", TOOLS)
    assert check_file(write("a.yaml", WHOLE)).ok
    chance, refused = random.Random(1), 0
    for _ in range(1000):
        text = WHOLE
        for _ in range(chance.randint(1, 2)):
            part = chance.choice(list(re.finditer(r"[\w.]+(:\w+)?|\[.*\]|\{[^{}]*\}", text)))
            text = text[: part.start()] + chance.choice(SCRAPS) + text[part.end() :]
        refused += not check_file(write("a.yaml", text)).ok
    assert 500 < refused < 1000
