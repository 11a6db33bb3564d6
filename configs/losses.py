"""Does any loss give better answers than kl? Up to nine objectives, on six seeds.

    pdlm sweep --workdir=runs/losses --study=losses --rates=0.0003,0.001,0.003,0.01,0.03 \\
      --plugin=examples/published_losses.py

With `--rates`, the first seed tunes and five are fresh. Three of the objectives are those that the
plug-in registers, and they are left out without it. The preset and the starting model are those of
`--study=answers`, and `--config=finetune --config.init_from=MODEL` takes a published model.
"""

from pdlm._presets.answers import PRESET, PRESET_FIELDS, get_start, require_checker

from pdlm import registry
from pdlm.config import Config
from pdlm.errors import UserError

__all__ = ["PRESET", "PRESET_FIELDS", "get_points", "get_start"]

_OBJECTIVES: list[dict[str, object]] = [
    {"loss.divergence": "kl"},
    {"loss.divergence": "kl", "loss.label_smoothing": 0.1},
    {"loss.divergence": "gce", "loss.power": 0.5},
    {"loss.divergence": "gce", "loss.power": 0.0},
    {"loss.divergence": "beta", "loss.power": 1.5},
    {"loss.divergence": "gce", "loss.power": 0.0, "loss.anchor": 0.05},
    {"loss.divergence": "entropy_adaptive", "loss.power": 1.0},
    {"loss.divergence": "error_norm_truncation", "loss.power": 1.38},
    {"loss.divergence": "direct_coverage", "loss.power": 16.0},
]


def get_points(config: Config) -> list[dict[str, object]]:
    require_checker(config, "losses")
    if config.distill.teacher:
        raise UserError(
            "--study=losses learns from the records' own answers. Drop distill.teacher, or use "
            "--study=distillation."
        )
    families = registry.names("loss.divergence")
    return [
        {**objective, "seed": seed}
        for seed in range(6)
        for objective in _OBJECTIVES
        if objective["loss.divergence"] in families
    ]
