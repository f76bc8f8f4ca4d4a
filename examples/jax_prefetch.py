"""JAX, with the next batch put on the device while the step runs.

Usage: jax_prefetch.py DATA, which holds train-* and test-* shards of 28 x 28 images.
"""

import sys

import jax
import jax.numpy as jnp

import aiotfrec

FEATURES = {"image_raw": aiotfrec.RawFeature([784], "uint8"), "label": aiotfrec.FixedLenFeature([], "int32")}


def logits(parameters, batch):
    weights, bias = parameters
    return (batch["image_raw"] / 255 - 0.25) @ weights + bias


@jax.jit
def step(parameters, batch):
    def loss(parameters):
        return -jnp.take_along_axis(
            jax.nn.log_softmax(logits(parameters, batch)), batch["label"][:, None], 1
        ).mean()

    return jax.tree.map(lambda value, slope: value - 0.1 * slope, parameters, jax.grad(loss)(parameters))


def main(data):
    parameters = jnp.zeros((784, 10)), jnp.zeros(10)
    # The transform runs on threads, ahead of the loop. drop_remainder keeps to one compiled shape.
    options = {"batch_size": 256, "shuffle": True, "epochs": 3, "drop_remainder": True}
    for batch in aiotfrec.stream(f"{data}/train-*", FEATURES, transform=jax.device_put, **options):
        parameters = step(parameters, batch)

    tests = aiotfrec.stream(f"{data}/test-*", FEATURES, batch_size=1000)
    right = jnp.concatenate([logits(parameters, batch).argmax(1) == batch["label"] for batch in tests])
    print(f"test accuracy: {right.mean():.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
