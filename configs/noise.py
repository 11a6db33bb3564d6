"""Labeau and Allauzen 2017, as the lecture shows it: NCE on a full vocabulary, by noise. 26 runs.

    pdlm sweep --workdir=runs/noise --study=noise --config.data.source=FOLDER

Their table is one epoch of four noises at four k. Their figure is five epochs at k = 100,
by distortion; the lecture does not list those, so the five here are ours. The table gains trigram
noise, which the lecture names. One more run shows what negative sampling does to a language model.
Without `--config` it takes `small`.
"""

from pdlm.config import Config

PRESET = "small"

_SHARED = {
    "loss.estimator": "nce",
    "loss.divergence": "kl",
    "loss.power": 1.0,
    "data.min_count": 1,
    "data.max_vocabulary": None,
}
_NOISES = [("uniform", 1.0), ("unigram", 1.0), ("unigram", 0.25), ("bigram", 1.0), ("trigram", 1.0)]


def get_points(config: Config) -> list[dict[str, object]]:
    def point(epochs: int, noise: str, distortion: float, samples: int) -> dict[str, object]:
        drawn = {"loss.noise": noise, "loss.distortion": distortion, "loss.samples": samples}
        return _SHARED | drawn | {"epochs": epochs}

    table = [point(1, *noise, samples) for samples in (25, 100, 200, 500) for noise in _NOISES]
    negative = point(1, "unigram", 1.0, 100) | {"loss.estimator": "negative_sampling"}
    figure = [point(5, "unigram", distortion, 100) for distortion in (0.0, 0.25, 0.5, 0.75, 1.0)]
    return [*table, negative, *figure]
