"""What a scenario file demands of all of a script's conversations, and not of just one."""

from functools import lru_cache

from cuecard.core.errors import ConfigError
from cuecard.runtime.agent import AnyAgent
from cuecard.script import ScriptAgent, differences, prove
from cuecard.testing.case import Case
from cuecard.testing.checks import Problem
from cuecard.testing.results import Failure, Result

_MOST_NOTED = 3


def check_requirement(case: Case, agent: AnyAgent, result: Result) -> None:
    """Only a proof passes: "unknown" fails, since it could hide a way round the condition."""
    requirement = case.requirement
    assert requirement
    try:
        if not isinstance(agent, ScriptAgent):
            raise ConfigError("'require' is for Agent Script, whose every path can be followed.")
        proof = prove(agent.script, requirement.never, requirement.unless)
    except ConfigError as error:
        raise ConfigError(f"{case.where}: {error}") from None
    result.runs, result.passes = 1, int(proof.verdict == "holds")
    if result.passes:
        result.notes += filter(None, [proof.reason])
        return
    steps = [f"{number}. {event}" for number, event in enumerate(proof.path, 1)]
    got = "\n".join([f"{'unknown. ' * (proof.verdict == 'unknown')}{proof.reason}", *steps])
    wanted = f"no way to {requirement.never} unless {requirement.unless}"
    result.failure = Failure([Problem("require", wanted, got, where=case.where)])


@lru_cache(maxsize=16)  # it is asked for each scenario
def org_notes(agent: AnyAgent) -> list[str]:
    """A pass here says less about the org if the org would run the script differently."""
    if not (isinstance(agent, ScriptAgent) and agent.script.source.for_org):
        return []
    found = differences(agent.script)[1]
    lines = sorted({each.line for each in found})
    listed = ", ".join(map(str, lines[:_MOST_NOTED])) + ", ..." * (len(lines) > _MOST_NOTED)
    return [
        f"an org would run {each.file} differently (line {listed}): see 'cuecard check'"
        for each in found[:1]
    ]
