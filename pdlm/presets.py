"""The presets, under the import path that users' config files know."""

from pdlm.config import PRESETS, load_config

__all__ = ["PRESETS", "load_config"]
