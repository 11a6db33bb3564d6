"""Published BERT and RoBERTa checkpoints, as pdlm's own config and parameters."""

import re
from typing import Any

import numpy as np

from pdlm.config import Config, checked, find
from pdlm.data import SubwordTokenizer
from pdlm.errors import UserError
from pdlm.models.causal import Params
from pdlm.models.published.files import ModelFiles

# By `model_type`, whether the model follows RoBERTa in its positions and its tokenizer's files.
_ARCHITECTURES = {"bert": False, "roberta": True, "camembert": True, "xlm-roberta": True}
# Our field, their key, and their default.
_FIELDS = (
    ("model.features", "hidden_size", 768),
    ("model.hidden", "intermediate_size", 3072),
    ("model.layers", "num_hidden_layers", 12),
    ("model.input_dropout", "hidden_dropout_prob", 0.1),
    ("model.hidden_dropout", "hidden_dropout_prob", 0.1),
    ("bert.heads", "num_attention_heads", 12),
    ("bert.activation", "hidden_act", "gelu"),
    ("bert.epsilon", "layer_norm_eps", 1e-12),
)
_DENSE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attended": "attention.output.dense",
    "widen": "intermediate.dense",
    "output": "output.dense",
}
_NORMS = {"attended_norm": "attention.output.LayerNorm", "output_norm": "output.LayerNorm"}


def read_bert(name: str) -> tuple[Config, Params, SubwordTokenizer]:
    """The model in an absolute folder, or of that name on the hub."""
    files = ModelFiles(name)
    described = files.json("config.json")
    _check_architecture(name, described)
    is_bert, config = not _ARCHITECTURES[described["model_type"]], Config()
    pieces, tensors = files.pieces(is_bert), _Tensors(files.tensors())
    try:
        for field, key, default in _FIELDS:
            find(config, field).assign(described.get(key, default))
        # RoBERTa counts positions from after its padding id.
        offset = 0 if is_bert else described.get("pad_token_id", 1) + 1
        params = _params(tensors, config, offset)
        config.model.kind, config.window = "bert", len(params["model"]["transformer"]["positions"])
        config = checked(config)
    except UserError as error:
        raise UserError(f"Cannot load {name}: {error}") from error
    if pieces.size > len(params["tables"]["words"]):
        raise UserError(f"The tokenizer of {name} has more pieces than its model. Give its own.")
    return config, params, pieces


def _check_architecture(name: str, described: dict[str, Any]) -> None:
    if "model_type" not in described:
        raise UserError(
            f"{name} has no config.json that names a model_type. Give the folder that `pdlm "
            "encoder train` or transformers' save_pretrained wrote to."
        )
    found = str(described["model_type"])
    if found in _ARCHITECTURES and described.get("is_decoder"):
        found += " decoder"
    if (positions := described.get("position_embedding_type") or "absolute") != "absolute":
        found += f" with {positions} positions"
    if found not in _ARCHITECTURES:
        raise UserError(
            f"The architecture of {name} is {found}, which pdlm does not have. Give a model of "
            f"one of these: {', '.join(_ARCHITECTURES)}."
        )


class _Tensors:
    """Weights by their names in a bare model, whatever head or age the checkpoint has."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self._tensors = {}
        for name, tensor in tensors.items():
            name = re.sub(r"^\w+\.(?=embeddings\.|encoder\.)", "", name)
            self._tensors[name.replace(".gamma", ".weight").replace(".beta", ".bias")] = tensor

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """A tensor in float32. `None` stands for any size."""
        tensor = self._tensors.pop(name, np.zeros(()))
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(wanted not in (None, n) for wanted, n in sizes):
            raise UserError(
                f"its weights have no {name} of the shape that config.json implies. Fetch the "
                "model again."
            )
        return tensor.astype(np.float32, copy=False)

    def dense(self, name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        kernel = np.ascontiguousarray(self.take(f"{name}.weight", outputs, inputs).T)
        return {"kernel": kernel, "bias": self.take(f"{name}.bias", outputs)}

    def norm(self, name: str, size: int) -> dict[str, np.ndarray]:
        return {"scale": self.take(f"{name}.weight", size), "bias": self.take(f"{name}.bias", size)}


def _params(tensors: _Tensors, config: Config, offset: int) -> dict[str, Any]:
    width, wide = config.model.features, config.model.hidden
    words, positions, segments = (
        tensors.take(f"embeddings.{kind}_embeddings.weight", None, width)
        for kind in ("word", "position", "token_type")
    )
    transformer: dict[str, Any] = {
        "positions": positions[offset:],
        "segments": np.resize(segments, (2, width)),
        "input_norm": tensors.norm("embeddings.LayerNorm", width),
    }
    sizes = {"widen": (width, wide), "output": (wide, width)}
    for index in range(config.model.layers):
        layer = f"encoder.layer.{index}"
        transformer[f"layer_{index}"] = {
            ours: tensors.dense(f"{layer}.{theirs}", *sizes.get(ours, (width, width)))
            for ours, theirs in _DENSE.items()
        } | {ours: tensors.norm(f"{layer}.{theirs}", width) for ours, theirs in _NORMS.items()}
    return {"tables": {"words": words}, "model": {"transformer": transformer}}
