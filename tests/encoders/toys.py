"""A toy treebank, and encoders and taggers that are small enough to compile quickly."""

import numpy as np

import pdlm

ENDINGS = {"NOUN": "um", "VERB": "ed", "ADJ": "ig"}
LETTERS = {"characters.features": 8, "characters.filters": "4,12", "characters.length": 6}
SMALL = {"model.features": 16, "model.hidden": 16, "batch_size": 8, "optimizer.warmup_steps": 0}
SMALL |= {"optimizer.learning_rate": 0.02, "epochs": 2, "model.layers": 1}
GAMMA = {"loss.divergence": "gamma", "loss.power": 1.2, "loss.samples": 8}
FIELDS = {
    "elmo": SMALL
    | LETTERS
    | GAMMA
    | {"epochs": 8}
    | {"window": 8, "model.input_dropout": 0.1, "model.layers": 2},
    "bert": SMALL | {"window": 18, "bert.heads": 2, "bert.pieces": 45, "model.input_dropout": 0.1},
    "characters": SMALL | LETTERS | {"window": 8, "characters.affixes": 2},
    "tagger_bert": SMALL | {"window": 8},
}


def config(preset, source, fields=None):
    return pdlm.load_config(preset, FIELDS[preset] | {"data.source": source} | (fields or {}))


def flags(preset, source, workdir, fields=None):
    fields = FIELDS[preset] | {"data.source": source} | (fields or {})
    command = "encoder" if preset in ("elmo", "bert") else "tagger"
    options = [f"--workdir={workdir}", f"--config={preset}"]
    return [command, "train", *options, *(f"--config.{k}={v}" for k, v in fields.items())]


def sentences(count, seed):
    """A word's ending gives its tag, and its stem is random, so most words are new."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        tags = rng.choice([*ENDINGS, "DET"], rng.integers(2, 12)).tolist()
        stems = ["".join(rng.choice(list("abcéfhklno"), 3)) for _ in tags]
        yield [
            (stem + ENDINGS[tag] if tag in ENDINGS else "the", tag)
            for stem, tag in zip(stems, tags, strict=True)
        ]


def as_conllu(tagged):
    lines = []
    for sentence in tagged:
        lines += [f"{i}\t{w}\t_\t{tag}" + "\t_" * 6 for i, (w, tag) in enumerate(sentence, 1)]
        lines.append("")
    return "\n".join(lines) + "\n"


def write_treebank(folder):
    folder.mkdir(exist_ok=True)
    for seed, (split, count) in enumerate({"train": 120, "dev": 20, "test": 20}.items()):
        (folder / f"xx_toy-ud-{split}.conllu").write_bytes(
            as_conllu(sentences(count, seed)).encode()
        )
    return folder
