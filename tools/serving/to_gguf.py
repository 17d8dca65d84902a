"""Download SmolLM2-135M-Instruct from Hugging Face, and write it as GGUF for `llama-server`.

Usage: to_gguf.py FILE. It needs the packages gguf and huggingface_hub.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(name):
    return Path(hf_hub_download(MODEL, name))


def tensors_in(file):
    """A safetensors file is a length, a JSON index of that length, and the data."""
    raw = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(bytes(raw[:8]), "little")
    index = json.loads(bytes(raw[8:start]))
    index.pop("__metadata__", None)
    for name, entry in index.items():
        assert entry["dtype"] == "BF16", entry
        begin, end = entry["data_offsets"]
        # NumPy has no bfloat16, which is the upper half of a float32.
        halves = np.array(raw[start + begin : start + end]).view("<u2")
        yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def interleave(weights, heads):
    """The checkpoint rotates row i of a head with row i + half, and llama.cpp with row i + 1."""
    rows = np.arange(len(weights)).reshape(heads, 2, -1)
    return weights[rows.transpose(0, 2, 1).ravel()]


def add_tokenizer(writer, config):
    tokenizer = json.loads(fetch("tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens, kinds = sorted(vocabulary, key=vocabulary.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads(fetch("tokenizer_config.json").read_bytes())["chat_template"]
    )


def convert(output):
    config = json.loads(fetch("config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    partial = output.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors_in(fetch("model.safetensors")):
        if count := heads.get(name.split(".")[-2]):
            weights = interleave(weights, count)
        stored = weights.astype(np.float16) if weights.ndim == 2 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]))
