"""Figure 1 of Labeau and Cohen 2019: kl, and each family at 0.9 and 1.1, exact. 7 runs.

    pdlm sweep --workdir=runs/figure1 --config=ptb --study=figure1 \\
      --config.data.source=FOLDER --config.epochs=20

It keeps every training word. Give it a corpus that still has its rare words: the
paper's is licensed, and those of `ptb` and `wikitext2` were cut before they were published.
"""

from pdlm.config import Config

NEEDS_RARE_WORDS = True

_SHARED = {"loss.estimator": "exact", "data.min_count": 1, "data.max_vocabulary": None}


def get_points(config: Config) -> list[dict[str, object]]:
    others = [(family, power) for family in ("alpha", "beta", "gamma") for power in (0.9, 1.1)]
    return [
        _SHARED | {"loss.divergence": family, "loss.power": power}
        for family, power in [("kl", 1.0), *others]
    ]
