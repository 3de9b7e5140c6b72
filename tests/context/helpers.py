from cuecard import Agent, Runner
from cuecard.testing import ScriptedModel


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def told(request):
    return f"{request.system}\n\n{request.late}"


class Run:
    """An agent on a scripted model, in one session."""

    def __init__(self, *steps, runner=None, **agent):
        self.model = ScriptedModel(steps)
        self.runner = Runner(Agent("a", **agent), model=self.model, **runner or {})
        self.events = []

    async def say(self, text="go", **options):
        stream = self.runner.stream(text, **{"session_id": "s", **options})
        self.events += [event async for event in stream]
        return self

    async def sections(self, name):
        prompt = await self.runner.explain(session_id="s")
        return [section for section in prompt.sections if section.name == name]

    @property
    def prompts(self):
        return [told(request) for request in self.model.requests]

    @property
    def results(self):
        return [event for event in self.events if event.type == "tool_result"]

    @property
    def statuses(self):
        return [result.status for result in self.results]

    @property
    def notices(self):
        return [event.message for event in self.events if event.type == "notice"]
