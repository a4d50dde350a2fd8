"""The wavy problem in TensorFlow Probability. It runs in that library's own environment.

Reads {"x", "y", "case"} as JSON on standard input, and prints losses and times as JSON.
"""

import json
import os
import sys
import time

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras as keras

tfd, layers = tfp.distributions, tfp.layers
job = json.load(sys.stdin)
x, y = np.array(job["x"], np.float32), np.array(job["y"], np.float32)[:, None]


def normal(predicted):
    if not predicted:
        return layers.DistributionLambda(lambda t: tfd.Normal(t, 1.0))
    return layers.DistributionLambda(
        lambda t: tfd.Normal(t[..., :1], 1e-5 + tf.nn.softplus(t[..., 1:]))
    )


def weights(spread):
    def make(kernel_size, bias_size=0, dtype=None):
        n = kernel_size + bias_size

        def distribution(t):
            return tfd.Independent(
                tfd.Normal(t[:n], tf.nn.softplus(t[n:] - 2) if spread else 10.0), 1
            )

        values = layers.VariableLayer(2 * n, dtype=dtype, trainable=spread)
        return keras.Sequential([values, layers.DistributionLambda(distribution)])

    return make


def line(outputs, uncertain):
    first = keras.layers.Dense(outputs, kernel_initializer="zeros")
    if uncertain:
        first = layers.DenseVariational(
            outputs, weights(True), weights(False), kl_weight=1 / len(x)
        )
    model = keras.Sequential([first, normal(outputs == 2)])
    model.compile(keras.optimizers.Adam(0.01), lambda y, made: -made.log_prob(y))
    start = time.perf_counter()
    model.fit(x, y, epochs=500, batch_size=32, verbose=0)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    draws = [model(x) for _ in range(100)]
    draw_seconds = time.perf_counter() - start
    nll = np.mean([-draw.log_prob(y) for draw in draws])
    return {"s": seconds, "draws s": draw_seconds, "loss": float(nll + sum(model.losses))}


class Kernel(keras.layers.Layer):
    def __init__(self):
        super().__init__(dtype="float64")
        self.raw = self.add_weight("raw", [2], initializer="zeros")

    def call(self, x):
        return x

    @property
    def kernel(self):
        scales = tf.nn.softplus(self.raw * [0.1, 5.0])
        return tfp.math.psd_kernels.ExponentiatedQuadratic(scales[0], scales[1])


def process():
    keras.backend.set_floatx("float64")
    points = keras.initializers.Constant(np.linspace(-20, 60, 40)[None, :, None])
    layer = layers.VariationalGaussianProcess(
        40,
        Kernel(),
        [1],
        inducing_index_points_initializer=points,
        unconstrained_observation_noise_variance_initializer=keras.initializers.Constant(0.5),
    )
    model = keras.Sequential([keras.layers.InputLayer([1]), layer])
    model.compile(
        keras.optimizers.Adam(0.01),
        lambda y, made: made.variational_loss(y, kl_weight=np.float64(32 / len(x))),
    )
    start = time.perf_counter()
    model.fit(x.astype(float), y[:, 0].astype(float), epochs=1000, batch_size=32, verbose=0)
    return {
        "s": time.perf_counter() - start,
        "mean": model(x.astype(float)).mean().numpy().ravel().tolist(),
    }


keras.utils.set_random_seed(0)
print(
    json.dumps(
        process() if job["case"] == "gp" else [line(o, u) for u in (False, True) for o in (1, 2)]
    )
)
