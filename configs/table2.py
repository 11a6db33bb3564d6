"""Table 2 of Labeau and Cohen 2019, on the Penn Treebank: 51 runs.

    pdlm sweep --workdir=runs/table2 --config=ptb --study=table2

Its report also gives this corpus's half of Table 4, Figures 2 and 5, and the
appendix's figures by bucket for sampled objectives.
"""

from pdlm.config import Config

SOURCE = "ptb"

_NEAR = (0.9, 0.99, 1.0, 1.01, 1.1)
_POWERS = {"exact": _NEAR, "sampled_softmax": (0.5, *_NEAR, 1.5), "blackout": (0.5, *_NEAR, 1.5)}


def get_points(config: Config) -> list[dict[str, object]]:
    # The paper's row for power 1 is kl alone, though BlackOut's gamma has another limit.
    return [
        {
            "loss.estimator": estimator,
            "loss.divergence": "kl" if power == 1 else family,
            "loss.power": power,
        }
        for estimator, powers in _POWERS.items()
        for family in ("alpha", "beta", "gamma")
        for power in powers
    ]
