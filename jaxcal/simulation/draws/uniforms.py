"""The source of uniform numbers.

A uniform is held as a 32-bit word `w`, which stands for `(w + ½) / 2³²`. So both tails are resolved
equally well, and single and double precision get the same draws.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry_2x32

WORDS = 2**32


def random_words(stream: Array, numbers: Array, dimensions: Array) -> Array:
    """Independent uniforms (numbers, dimensions). Each depends on its stream and place alone.

    They are the Threefry hash of that place (Salmon and others, 2011), which no setting of JAX
    changes.
    """
    places = jnp.stack(jnp.broadcast_arrays(numbers[:, None], dimensions), dtype=jnp.uint32)
    return threefry_2x32((stream[0], stream[1]), places)[0]
