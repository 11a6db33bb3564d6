"""Count vectors: positive PMI within five words, reduced to 100 features by a truncated SVD.

    pdlm vectors train --config=ppmi_svd --config.data.lowercase --workdir=runs/ppmi_svd

`docs/results.md` gives their scores.
"""

from pdlm.config import Config, DataConfig, ModelConfig


def get_config() -> Config:
    return Config(
        data=DataConfig(source="wikitext2", min_count=5),
        model=ModelConfig(kind="counts", features=100),
        window=5,
    )
