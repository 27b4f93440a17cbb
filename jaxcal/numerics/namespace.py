"""One formula for NumPy on the host and for JAX in compiled code."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

AnyArray: TypeAlias = Any  # NumPy's on the host, and JAX's in compiled code
PyTree: TypeAlias = Any  # nested containers of arrays


def namespace(*arrays: object) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
