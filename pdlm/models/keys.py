"""A step's random keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdlm.system import parallel


class Keys(NamedTuple):
    """A step's randomness, which does not depend on the number of devices."""

    stacked: Array  # one array, since each derivation is costly to compile

    @classmethod
    def for_shard(cls, key: Array, sequences: int) -> "Keys":
        """The keys of this device, which holds `sequences` sequences."""
        indices = 1 + parallel.device_index() * sequences + jnp.arange(sequences)
        return cls(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.pad(indices, (1, 0))))

    @property
    def shared(self) -> Array:
        """The key that is the same on every device."""
        return self.stacked[0]

    @property
    def sequences(self) -> Array:
        """A key for each local sequence, from its index in the global batch."""
        return self.stacked[1:]

    def split(self, count: int) -> list["Keys"]:
        """Independent keys for `count` uses."""
        return [
            Keys(keys) for keys in jax.vmap(jax.random.split, (0, None), 1)(self.stacked, count)
        ]
