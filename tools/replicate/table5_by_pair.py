"""A study: the runs of `table5` on the Penn Treebank, with the paper's largest gain first."""

from pdlm.config import Config

_SEEDS = 5
_COMPARISONS = [
    ("sampled_softmax", [("kl", 1.0), ("alpha", 0.95)]),
    ("blackout", [("kl", 1.0), ("beta", 1.1)]),
    ("exact", [("kl", 1.0)]),
]


def get_points(config: Config) -> list[dict[str, object]]:
    # The two sides of a comparison are neighbours, so that they train together on each seed.
    return [
        {"loss.estimator": estimator, "loss.divergence": family, "loss.power": power, "seed": seed}
        for estimator, sides in _COMPARISONS
        for seed in range(_SEEDS)
        for family, power in sides
    ]
