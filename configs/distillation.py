"""Which matters more to a student, the divergence or whose answers it is taken on? Six seeds.

    pdlm sweep --workdir=runs/students --study=distillation --config.distill.teacher=TEACHER \\
      --rates=0.01,0.03,0.1

Kl, reverse kl, jsd and alpha-beta are each taken on the records' answers, and on the student's own.
With `--rates`, the first seed tunes and five are fresh. Without `init_from`, kl first teaches the
student that all start from, since the others learn slowly from random weights.
"""

import dataclasses

from pdlm._presets.answers import require_checker

from pdlm.config import Config, LossConfig
from pdlm.errors import UserError

PRESET = "paths"
PRESET_FIELDS = {"model.features": 16, "model.hidden": 64}  # A larger student matches its teacher.

_DIVERGENCES: list[dict[str, object]] = [
    {"loss.divergence": "kl"},
    {"loss.divergence": "reverse_kl"},
    {"loss.divergence": "jsd", "loss.power": 0.5},
    {"loss.divergence": "alpha_beta", "loss.power": 0.2, "loss.second_power": 0.7},
]


def get_start(config: Config) -> Config:
    on_fixed_text = dataclasses.replace(config.distill, on_policy=0.0)
    return dataclasses.replace(config, loss=LossConfig(), distill=on_fixed_text, monitor=None)


def get_points(config: Config) -> list[dict[str, object]]:
    require_checker(config, "distillation")
    if config.distill.teacher is None:
        raise UserError(
            "--study=distillation needs a teacher. Set distill.teacher to a run or a published "
            "model. `pdlm train --config=paths` trains one for the study's own preset."
        )
    return [
        {**divergence, "distill.on_policy": share, "seed": seed}
        for seed in range(6)
        for share in (0.0, 1.0)
        for divergence in _DIVERGENCES
    ]
