"""Table 5 of Labeau and Cohen 2019: kl against the paper's best powers, on five seeds.

    pdlm sweep --workdir=runs/table5 --config=paper_ptb --study=table5

`ptb` and `wikitext2` each get their two pairings, which is 25 runs. Any other corpus
gets all four, which is 35. `make replicate` trains the same runs on the Penn Treebank, in boxes
of time and with the paper's largest gain first.
"""

from pdlm.config import Config

_PAIRINGS = {
    "ptb": [("sampled_softmax", "alpha", 0.95), ("blackout", "beta", 1.1)],
    "wikitext2": [("sampled_softmax", "gamma", 1.075), ("blackout", "alpha", 1.1)],
}


def pairings(config: Config) -> list[tuple[str, str, float]]:
    """Returns each estimator, family and power that the paper chose for the config's corpus."""
    return _PAIRINGS.get(config.data.source, [*_PAIRINGS["ptb"], *_PAIRINGS["wikitext2"]])


def get_points(config: Config) -> list[dict[str, object]]:
    baselines = [(estimator, "kl", 1.0) for estimator in ("exact", "sampled_softmax", "blackout")]
    return [
        {"loss.estimator": estimator, "loss.divergence": family, "loss.power": power, "seed": seed}
        for seed in range(config.seed, config.seed + 5)
        for estimator, family, power in [*baselines, *pairings(config)]
    ]
