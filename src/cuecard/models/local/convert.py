"""Turns a SmolLM2 checkpoint into a GGUF file, without torch."""

import json
from collections.abc import Callable
from pathlib import Path

import gguf
from gguf.utility import SafetensorsLocal

from cuecard.core.files import read_text

Files = Callable[[str], Path]  # from a name among `SOURCE_FILES` to its path
SOURCE_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
QUANTISED_FROM = 2048  # a hidden size; narrower models are small enough as they are


def is_convertible(get: Files) -> bool:
    """Other families would convert too, into a model that writes nonsense."""
    config = json.loads(read_text(get("config.json")))
    family = [config.get(key) for key in ("model_type", "vocab_size", "torch_dtype")]
    return family == ["llama", 49152, "bfloat16"] and not config.get("rope_scaling")


def convert(get: Files, target: Path) -> None:
    config, tokenizer, chat = (
        json.loads(read_text(get(f"{name}.json")))
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads

    writer = gguf.GGUFWriter(target, "llama")
    kind = "Q8_0" if config["hidden_size"] >= QUANTISED_FROM else "F16"
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := chat.get("chat_template"):
        writer.add_chat_template(template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in SafetensorsLocal(get("model.safetensors")).tensors.items():
        values = gguf.dequantize(tensor.mmap_bytes(), gguf.GGMLQuantizationType.BF16)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Rotary pairs: half a head apart in the checkpoint, side by side in llama.cpp.
            values = values.reshape(-1, 2, head_size // 2, tensor.shape[1]).swapaxes(1, 2)
        stored = gguf.GGMLQuantizationType[kind if len(tensor.shape) > 1 else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight",)) or name,
            gguf.quantize(values.reshape(tensor.shape), stored),
            raw_dtype=stored,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
