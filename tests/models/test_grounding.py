"""Gemini says which page supports which part of its answer, and how surely."""

import pytest
from google.genai.types import GroundingMetadata

from cuecard import Agent, ModelSettings, Runner
from tests.models.helpers import model_at, replying
from tests.models.test_features import GEMINI, gemini_says

A, B, C = [{"web": {"uri": f"https://r.example/{n}", "domain": f"{n}.org"}} for n in "abc"]


def grounded(text, chunks, indices, scores=None, **more):
    support = {"segment": {"text": text}, "groundingChunkIndices": indices}
    support |= {"confidenceScores": scores} if scores else {}
    metadata = {"groundingChunks": chunks, "groundingSupports": [support]}
    GroundingMetadata.model_validate(metadata)
    return gemini_says({"text": text}, groundingMetadata=metadata, **more)


@pytest.mark.parametrize("later", [[B, C], [{"maps": {}}, A, B, C]], ids=["new", "repeated"])
async def test_each_claim_is_cited_with_its_page_and_confidence(later):
    first = grounded("Spain won.", [{"maps": {}}, A], [0, 1], [0.1, 0.9])
    server, _ = replying(first + grounded("In Berlin.", later, [1, 2, 9, -1], finishReason="STOP"))
    async with server as url:
        agent = Agent("a", model=model_at(url, GEMINI), settings=ModelSettings(web_search=True))
        cited = [e async for e in Runner(agent).stream("Who?") if e.type == "citation"]
    assert [(e.url[-1], e.domain, e.claim, e.confidence) for e in cited] == [
        ("a", "a.org", "Spain won.", 0.9),
        ("a", "a.org", "In Berlin.", None),
        ("b", "b.org", "In Berlin.", None),
        ("c", "c.org", "", None),
    ]
