"""Which objective is robust to wrong training targets? Three seeds, and 168 runs.

    pdlm sweep --workdir=runs/corruption --study=corruption --rates=0.01,0.02,0.04
    pdlm sweep --workdir=runs/tags --study=corruption --config=words --config.data.source=TREEBANK

A share of the targets is wrong, at random or systematically. Validation and test stay clean. Kl
runs with and without label smoothing. Gamma is left out, since it is a scaled kl. Without
`--config` it takes `small`.
"""

from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.training import Kind

PRESET = "small"

_SHARES = (0.1, 0.2, 0.4)
_POWERS = {"alpha": (0.4, 0.6, 0.8), "beta": (1.2, 1.7)}
_SMOOTHING = (0.0, 0.1, 0.3)


def get_points(config: Config) -> list[dict[str, object]]:
    if not Kind.of(config).reads("corruption.share"):
        raise UserError(
            f"model.kind={config.model.kind} cannot corrupt its targets. Give --study=corruption a "
            "language model or a tagger."
        )
    conditions = [(0.0, "random")]
    conditions += [(share, pattern) for pattern in ("random", "systematic") for share in _SHARES]
    objectives = [("kl", 1.0, smoothing) for smoothing in _SMOOTHING]
    objectives += [(family, power, 0.0) for family, powers in _POWERS.items() for power in powers]
    return [
        {
            "corruption.share": share,
            "corruption.pattern": pattern,
            "loss.estimator": "exact",
            "loss.divergence": family,
            "loss.power": power,
            "loss.label_smoothing": smoothing,
            "seed": seed,
        }
        for share, pattern in conditions
        for seed in range(3)
        for family, power, smoothing in objectives
    ]
