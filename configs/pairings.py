"""Does the paper's gain survive tuning and a temperature? Its pairings against kl, on six seeds.

    pdlm sweep --workdir=runs/pairings --study=pairings --rates=0.008,0.016,0.032

Each pairing of Table 5 meets kl with the same estimator. With `--rates`, the first seed tunes and
five are fresh.
"""

from pdlm._presets.table5 import pairings

from pdlm.config import Config


def get_points(config: Config) -> list[dict[str, object]]:
    return [
        {"loss.estimator": estimator, "loss.divergence": name, "loss.power": value, "seed": seed}
        for seed in range(6)
        for estimator, family, power in pairings(config)
        for name, value in [("kl", 1.0), (family, power)]
    ]
