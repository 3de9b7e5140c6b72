import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cuecard.core.errors import ConfigError, ModelError
from cuecard.core.messages import ToolSpec
from cuecard.models import Request
from cuecard.models.local import LocalModel, catalog, convert, engine
from cuecard.models.local.catalog import DEFAULT_FILE, DEFAULT_REPO, DEMO_REPO, FALLBACK_REPO
from cuecard.models.local.download import choose_files

TOOLS = [ToolSpec("ping", "Check a host.", {"type": "object", "properties": {}})]
PREPARE = (
    "import asyncio; from cuecard.models.local import LocalModel; "
    "asyncio.run(LocalModel().prepare())"
)


@pytest.fixture
def full_hub(hub, tool_gguf):
    hub.repos[DEFAULT_REPO] = {DEFAULT_FILE: tool_gguf.read_bytes()}
    return hub


async def run_afresh(spec=""):
    engine.stop_all()
    model = LocalModel(spec)
    await model.prepare()
    return model


async def test_the_default_is_downloaded_once_and_then_needs_no_hub(full_hub, capfd):
    await run_afresh()
    assert ("GET", f"/{DEFAULT_REPO}/resolve/main/{DEFAULT_FILE}") in full_hub.requests
    out, err = capfd.readouterr()
    assert out == "" and err.startswith(f"Downloading {DEFAULT_FILE}") and "demo" not in err

    full_hub.requests.clear()
    model = await run_afresh()
    assert full_hub.requests == [] and capfd.readouterr() == ("", "")
    assert model.context_window == 8192
    assert not any(Path(os.environ["CUECARD_HOME"]).iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(full_hub):
    import pexpect

    shown, status = pexpect.run(f"{sys.executable} -c '{PREPARE}'", withexitstatus=True, timeout=90)
    assert status == 0 and b"100%|" in shown


async def test_a_refused_default_gives_way_to_the_demo_model_until_it_is_named(
    hub, tool_gguf, capfd
):
    await run_afresh()
    assert capfd.readouterr().err.count("only good for a demo") == 1
    assert "ping" in LocalModel().describe_tools(TOOLS, None)

    hub.requests.clear()
    hub.repos[DEFAULT_REPO] = {DEFAULT_FILE: tool_gguf.read_bytes()}
    await run_afresh()
    [line] = capfd.readouterr().err.splitlines()
    assert "refused" in line and f"local:{DEFAULT_REPO}" in line and hub.requests == []

    await run_afresh(DEFAULT_REPO)
    assert (await run_afresh()).describe_tools(TOOLS, None) == ""
    assert "demo" not in capfd.readouterr().err


async def test_the_larger_fallback_comes_before_the_demo_model(hub, capfd):
    hub.repos[FALLBACK_REPO] = hub.repos[DEMO_REPO]
    assert await (await run_afresh()).takes_late_system()
    said = capfd.readouterr().err
    assert "so this is SmolLM2-1.7B-Instruct (to ask" in said and "demo" not in said
    assert not any(DEMO_REPO in path for _, path in hub.requests)


async def test_naming_the_larger_fallback_is_a_way_out_of_the_demo_model(hub):
    assert not await (await run_afresh()).takes_late_system()
    hub.repos[FALLBACK_REPO] = hub.repos[DEMO_REPO]
    await run_afresh(FALLBACK_REPO)
    assert catalog.recall("").repo == FALLBACK_REPO


def test_what_the_first_release_fell_back_to_is_chosen_again(hub, tool_gguf):
    note = catalog.cache_path("", "").with_name("e3b0c44298fc1c14.json")
    note.parent.mkdir(parents=True)
    note.write_text(json.dumps({"path": str(tool_gguf), "repo": DEMO_REPO}))
    assert catalog.recall("") is None


async def test_a_wide_model_is_quantised_and_stays_close(
    hub, checkpoint, tool_gguf, tmp_path, monkeypatch
):
    async def chances(path):
        client = await LocalModel(str(path))._connect()
        return (await client.weigh(Request(system="", messages=[]), "Hello", [*"abcdef"]))[0]

    monkeypatch.setattr(convert, "QUANTISED_FROM", 32)
    convert.convert(checkpoint.joinpath, small := tmp_path / "small.gguf")
    assert small.stat().st_size < tool_gguf.stat().st_size - 10**6
    plain = await chances(tool_gguf)
    assert await chances(small) == pytest.approx(plain, rel=0.005)
    assert max(plain.values()) > 1.05 * min(plain.values())


@pytest.mark.parametrize(
    ("repo", "status"), [(DEFAULT_REPO, 429), (DEFAULT_REPO, 503), (FALLBACK_REPO, 400)]
)
async def test_an_outage_is_no_refusal(hub, repo, status):
    hub.repos[repo] = status
    with pytest.raises(ModelError, match=f"Could not download .*HTTP {status}.*run again"):
        await run_afresh()
    assert not any(DEMO_REPO in path for _, path in hub.requests)


async def test_a_named_model_is_never_swapped(hub):
    with pytest.raises(ConfigError, match=f"refused {DEFAULT_REPO} .*HF_TOKEN"):
        await run_afresh(DEFAULT_REPO)
    assert not any(DEMO_REPO in path for _, path in hub.requests)


async def test_a_download_cut_short_is_an_error_and_the_next_run_mends_it(full_hub):
    full_hub.cut_short = True
    with pytest.raises(ModelError, match="Could not download"):
        await run_afresh()
    assert catalog.recall("") is None
    full_hub.cut_short = False
    await run_afresh()
    assert catalog.recall("").repo == DEFAULT_REPO


async def test_cancelling_stops_a_download_and_leaves_no_partial_file(full_hub, tmp_path):
    full_hub.go_on.clear()
    task = asyncio.create_task(run_afresh())
    await asyncio.to_thread(full_hub.halfway.wait, 60)
    assert list(tmp_path.rglob("*.incomplete"))
    task.cancel()
    await asyncio.to_thread(engine._engines[""].process.wait, 60)
    assert not list(tmp_path.rglob("*.incomplete"))
    full_hub.go_on.set()
    await LocalModel().prepare()


def test_two_first_runs_share_one_download(full_hub):
    full_hub.go_on.clear()
    command = [sys.executable, "-c", PREPARE]
    with subprocess.Popen(command) as first:
        full_hub.halfway.wait(60)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as second:
            said = second.stderr.readline()
            full_hub.go_on.set()
    assert said.startswith("Waiting for another process")
    assert first.returncode == second.returncode == 0
    assert len([r for r in full_hub.requests if r[0] == "GET" and DEFAULT_FILE in r[1]]) == 1


async def test_a_damaged_download_is_named_and_deleting_it_helps(full_hub):
    await run_afresh()
    engine.stop_all()
    path = Path(catalog.recall("").path).resolve()
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ConfigError, match=r"cannot be loaded \(.+\).*delete it") as caught:
        await run_afresh()
    assert str(caught.value).startswith(str(path))
    path.unlink()
    await run_afresh()


async def test_a_damaged_checkpoint_is_named(hub):
    hub.repos[DEMO_REPO]["model.safetensors"] = hub.repos[DEMO_REPO]["model.safetensors"][:-500]
    with pytest.raises(ConfigError, match=r"is damaged .* Delete .*SmolLM2-135M-Instruct and run"):
        await run_afresh(DEMO_REPO)


async def test_other_checkpoints_are_refused_before_their_weights_are_fetched(hub):
    config = json.dumps({"model_type": "qwen3"}).encode()
    hub.repos["acme/big"] = hub.repos[DEMO_REPO] | {"config.json": config}
    with pytest.raises(ConfigError, match="acme/big has no GGUF file"):
        await run_afresh("acme/big")
    assert not any("safetensors" in path for _, path in hub.requests)


async def test_a_quantisation_can_be_named(hub, tool_gguf):
    hub.repos["acme/m"] = {"m-Q4_K_M.gguf": b"not this one", "m-Q8_0.gguf": tool_gguf.read_bytes()}
    assert (await run_afresh("acme/m:q8_0")).name == "local:acme/m:q8_0"
    assert not any("Q4_K_M" in path for _, path in hub.requests)


PARTS = ["big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf"]
FILES = ["README.md", "m-BF16.gguf", "m-F16.gguf", "m.q4_k_m.gguf", "mmproj-F16.gguf", *PARTS[::-1]]


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        (FILES, "", ["m.q4_k_m.gguf"]),
        (FILES, "f16", ["m-F16.gguf"]),
        (FILES, "m-BF16.gguf", ["m-BF16.gguf"]),
        (FILES, "Q6_K", PARTS),
        (FILES, PARTS[1], PARTS),
        (["only.gguf", "mmproj.gguf"], "", ["only.gguf"]),
    ],
)
def test_choosing_a_file(files, wanted, chosen):
    assert choose_files("acme/m", files, wanted) == chosen


def test_an_unknown_quantisation_lists_what_there_is():
    with pytest.raises(ConfigError, match=r"no 'Q2' file.*m-F16\.gguf"):
        choose_files("acme/m", FILES, "Q2")
