"""An affine layer that multiplies with pdlm's `matmul`."""

import flax.linen as nn
from jax import Array

from pdlm.models.matmul import matmul


class Dense(nn.Module):
    """Computes `x @ kernel + bias` on the last axis."""

    features: int
    dtype: str = "float32"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        flat = matmul(self.dtype, x.reshape(-1, x.shape[-1]), kernel) + bias
        return flat.reshape(*x.shape[:-1], self.features)
