"""Runs NumPyro's NUTS through a transform of which only the forward function is written.

The data are Gaussian noise around an unknown mean, warped. Since the warp is invertible, the
posterior of the mean is that of the unwarped data, which is known. The prior is warped too, so the
sampler moves through the inverse and its log-determinant at every step.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from absl import app, flags, logging
from numpyro.infer import MCMC, NUTS

import jaxharvest as jh

_SAMPLES = flags.DEFINE_integer("samples", 4000, "Draws from the posterior.", lower_bound=10)
MEAN, COUNT = np.array([0.8, -0.5]), 10


def warp(z):
    """A coupling, after a monotone map that has no inverse in closed form."""
    a, b = z + jnp.exp(z / 2)
    return jnp.stack([a, b * jnp.exp(jnp.tanh(a) / 2) + jnp.sin(a)])


def model(data):
    transform = jh.interop.numpyro_transform(warp, jnp.zeros(2))

    def warped(mean):
        return dist.TransformedDistribution(dist.Normal(mean, 1).to_event(1), transform)

    location = numpyro.sample("location", warped(jnp.zeros(2)))
    mean = numpyro.deterministic("mean", transform.inv(location))
    with numpyro.plate("points", len(data)):
        numpyro.sample("data", warped(mean), obs=data)


def main(_):
    noise = MEAN + np.random.default_rng(0).normal(size=(COUNT, 2))
    sampler = MCMC(NUTS(model), num_warmup=500, num_samples=_SAMPLES.value, progress_bar=False)
    sampler.run(jax.random.key(0), jax.vmap(warp)(noise))
    draws = np.asarray(sampler.get_samples()["mean"], float)
    exact = noise.sum(0) / (COUNT + 1), np.full(2, (COUNT + 1) ** -0.5)
    for name, (mean, deviation) in {"NUTS": (draws.mean(0), draws.std(0)), "exact": exact}.items():
        print(f"{name:5}  mean {np.round(mean, 3)}  deviation {np.round(deviation, 3)}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
