"""Figure 4 of Labeau and Cohen 2019: a fine grid of powers for the pairings of Table 5.

    pdlm sweep --workdir=runs/figure4 --config=ptb --study=figure4

The paper does not list its points, so this grid is ours: the paper's best power, four
steps of 0.025 on each side of it, and kl. `ptb` and `wikitext2` each get their two
pairings, which is 18 runs. Any other corpus gets all four, which is 34.
"""

from pdlm._presets.table5 import pairings

from pdlm.config import Config


def get_points(config: Config) -> list[dict[str, object]]:
    return [
        {"loss.estimator": estimator, "loss.divergence": family, "loss.power": power}
        for estimator, family, best in pairings(config)
        for power in [1.0, *(round(best + 0.025 * step, 3) for step in range(-4, 5))]
    ]
