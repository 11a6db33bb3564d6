"""Writing a causal transformer as a folder that transformers loads."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
from flax import traverse_util

from pdlm.config import Config, find
from pdlm.data import TOKENIZER_FILE, TextTokenizer
from pdlm.errors import UserError
from pdlm.models.causal import Params
from pdlm.models.published.architectures import GPT2, LLAMA, OUTPUT_TABLE, Architecture
from pdlm.models.published.files import CONFIG_FILE, WEIGHTS, JsonObject
from pdlm.models.published.text_tokenizer import GENERATION_FILE, added_by
from pdlm.models.published.tokenizer import OPTIONS_FILE
from pdlm.system import files, library


def architecture_of(config: Config) -> Architecture:
    """Returns the architecture that has a transformer's design, or refuses a mix of the two."""
    config = copy.deepcopy(config)
    design = config.transformer
    if design.key_heads == design.heads:
        design.key_heads = None
    nearest = LLAMA if design.rotary else GPT2
    needed = [f"{name}={x}" for name, x in nearest.design.items() if find(config, name).value != x]
    if design.activation not in nearest.activations:
        needed.append(f"transformer.activation={nearest.activations[0]}")
    if needed:
        raise UserError(
            f"transformers has no architecture with this run's design. The nearest, "
            f"{nearest.name}, needs {' and '.join(dict.fromkeys(needed)).lower()}. Train with that."
        )
    return nearest


def save_model(folder: Path, config: Config, params: Params, tokenizer: TextTokenizer) -> None:
    """Fills an empty folder. The weights are in float32."""
    architecture = architecture_of(config)
    flat, tensors = traverse_util.flatten_dict(params), {}
    for name, paths, is_transposed in architecture.links(config):
        tensor = np.concatenate([flat[path] for path in paths], -1)
        tensors[architecture.prefix + name] = tensor.T if is_transposed else tensor
    if not config.model.tied:
        tensors[OUTPUT_TABLE] = flat["tables", "outputs"]
    tensors = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
    try:
        library("safetensors.numpy").save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    except library("safetensors").SafetensorError as error:  # It stands for a full disk too.
        raise OSError(str(error)) from error
    files.write_json(folder / CONFIG_FILE, _described(architecture, config, tokenizer))
    shutil.copymode(folder / CONFIG_FILE, folder / WEIGHTS)  # The library lets only its owner read.
    files.write_json(folder / GENERATION_FILE, {**tokenizer.generation, **_token_ids(tokenizer)})
    files.write_bytes(folder / TOKENIZER_FILE, _with_start(tokenizer).encode())
    files.write_json(folder / OPTIONS_FILE, _tokenizer_options(config, tokenizer))


def _described(architecture: Architecture, config: Config, tokenizer: TextTokenizer) -> JsonObject:
    described = {key: find(config, field).value for field, (key, _) in architecture.keys.items()}
    described[architecture.keys["transformer.positions"][0]] = _positions(config)
    if architecture is GPT2:
        dropouts = (config.model.input_dropout, config.model.hidden_dropout, 0.0)
        described |= zip(("embd_pdrop", "resid_pdrop", "attn_pdrop"), dropouts, strict=True)
        described["n_ctx"] = _positions(config)  # llama.cpp's converter reads this older name.
    else:
        described["mlp_bias"] = config.transformer.biases
    return {
        "model_type": architecture.name,
        "architectures": [architecture.head],
        **{key: value for key, value in described.items() if value is not None},
        "vocab_size": len(tokenizer.words),
        **_token_ids(tokenizer),
    }


def _token_ids(tokenizer: TextTokenizer) -> JsonObject:
    ends = tokenizer.ends
    found = {"bos_token_id": tokenizer.bos, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    if "pad_token_id" in tokenizer.generation:
        found["pad_token_id"] = tokenizer.generation["pad_token_id"]
    elif (pad := tokenizer.options.get("pad_token")) in tokenizer.words:
        found["pad_token_id"] = tokenizer.words.index(pad)
    return found


def _with_start(tokenizer: TextTokenizer) -> str:
    """Returns a `tokenizer.json` that adds to a prompt just what training added."""
    parts = json.loads(tokenizer.content)
    start = [tokenizer.bos] if tokenizer.adds_bos else []
    if added_by(parts.get("post_processor")) != (start, []):
        marks = [{"SpecialToken": {"id": "start", "type_id": 0}}] * len(start)
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokens = [tokenizer.words[id_] for id_ in start]
        parts["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [*marks, first],
            "pair": [*marks, first, second],
            "special_tokens": {"start": {"id": "start", "ids": start, "tokens": tokens}},
        }
    # pdlm applies neither, and transformers would take them for its defaults.
    return json.dumps(parts | {"truncation": None, "padding": None}, ensure_ascii=False)


def _tokenizer_options(config: Config, tokenizer: TextTokenizer) -> JsonObject:
    splitter = json.loads(tokenizer.content).get("pre_tokenizer") or {}
    options = {
        **tokenizer.options,
        "tokenizer_class": "PreTrainedTokenizerFast",  # Other classes rebuild the tokenizer.
        # Without these two, transformers 4 feeds `token_type_ids`, and resets the first space.
        "model_input_names": ["input_ids", "attention_mask"],
        "add_prefix_space": splitter.get("add_prefix_space", False),
        "model_max_length": _positions(config),
        "clean_up_tokenization_spaces": False,
        "eos_token": tokenizer.words[tokenizer.eos],
    }
    # A line end must not become a special token, which transformers drops from generated text.
    if tokenizer.is_bos_special:
        options["bos_token"] = tokenizer.words[tokenizer.bos]
    # transformers leaves a chat's start token to its template.
    template = tokenizer.options.get("chat_template")
    start = tokenizer.decode([tokenizer.bos])
    if template and tokenizer.adds_bos and "bos_token" not in template and start not in template:
        options["chat_template"] = "{{ " + json.dumps(start) + " }}" + template
    return options


def _positions(config: Config) -> int:
    return config.transformer.positions or config.window
