import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from cuecard.models.local import LocalModel, engine
from cuecard.models.local.catalog import DEMO_REPO
from cuecard.models.local.convert import convert
from tests.models.local.hub import Hub

TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="session")
def demo_name():
    """Named, so that no test downloads the 2.5 GB default."""
    asyncio.run(LocalModel(DEMO_REPO).prepare())
    return f"local:{DEMO_REPO}"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """SmolLM2's tokenizer on one layer of noise: a real model that weighs 3 MB."""
    folder = tmp_path_factory.mktemp("checkpoint")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        source = try_to_load_from_cache(DEMO_REPO, name) or hf_hub_download(DEMO_REPO, name)
        shutil.copy(source, folder / name)
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    edit(folder / "config.json", num_attention_heads=1, num_key_value_heads=1, **size)
    shapes = {"embed_tokens": (49152, 32), "norm": (32,)}
    shapes |= {f"layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    header, data, random = {}, b"", np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / 10
        start, data = len(data), data + (values.view("<u4") >> 16).astype("<u2").tobytes()
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
        header[f"model.{name}.weight"] = entry
    head = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    return folder


@pytest.fixture(scope="session")
def tool_gguf(checkpoint, tmp_path_factory):
    """That noise with a chat template that shows tools."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("tools") / "copy")
    edit(folder / "tokenizer_config.json", chat_template=TOOL_TEMPLATE)
    convert(folder.joinpath, folder / "noise.gguf")
    return folder / "noise.gguf"


def edit(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """A machine with empty caches and no engine running, whose hub is on loopback."""
    monkeypatch.setattr(engine, "_engines", {})
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "caches"))
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.repos[DEMO_REPO] = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        yield server
        engine.stop_all()
