"""Both tables of Mnih and Teh 2012: exact training, and NCE by noise and k. 9 runs.

    pdlm sweep --workdir=runs/mnih_teh --study=mnih_teh

Without `--config` it takes `lbl`, which is their model and their corpus.
"""

from pdlm.config import Config

PRESET = "lbl"


def get_points(config: Config) -> list[dict[str, object]]:
    kl = {"loss.divergence": "kl", "loss.power": 1.0}
    nce = kl | {"loss.estimator": "nce", "loss.per_token": True, "loss.distortion": 1.0}
    sampled = [
        nce | {"loss.noise": noise, "loss.samples": samples}
        for noise in ("unigram", "uniform")
        for samples in (1, 5, 25, 100)
    ]
    return [*sampled, kl | {"loss.estimator": "exact"}]
