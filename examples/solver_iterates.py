"""Plots the path that Optimistix's BFGS takes down Rosenbrock's valley, from its loop's carry.

A sow in the objective would give every point that the line search tries. The carry holds those
that it accepts.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from absl import app, flags, logging
from matplotlib.figure import Figure

import jaxharvest as jh

_PLOT = flags.DEFINE_string("path", "iterates.png", "Where to write the plot.")
START, MAX_STEPS = (-1.2, 1.0), 256


def rosenbrock(y, _=None):
    return 100 * (y[1] - y[0] ** 2) ** 2 + (1 - y[0]) ** 2


def solve(y):
    return optimistix.minimise(rosenbrock, optimistix.BFGS(1e-5, 1e-5), y, max_steps=MAX_STEPS)


@jax.jit
def solve_with_iterates(y):
    def point(carry):
        # The carry is a flat tuple. The point comes before the solver's state.
        return next(leaf for leaf in carry if leaf.shape == y.shape)

    f = jh.tap(solve, {"iterates": "**:while0"})
    solution, reaps = jh.call_and_reap(f, reduce=point, capacity=MAX_STEPS)(y)
    return solution, reaps["iterates"]


def main(_):
    solution, buffer = solve_with_iterates(jnp.array(START))
    points = np.asarray(buffer.values[: buffer.count])
    accepted = points[np.append(True, np.diff(points, axis=0).any(1))]
    print(f"BFGS took {buffer.count} steps, and accepted {len(accepted)} points.")
    print(f"The last is {accepted[-1].round(3)}, and the solution is {solution.value.round(3)}.")

    figure = Figure(figsize=(6, 4.5), layout="constrained")
    panel, grid = figure.subplots(), np.mgrid[-1.5:1.5:300j, -0.5:1.5:300j]
    panel.contour(*grid, np.log1p(rosenbrock(grid)), 12, cmap="Greys", linewidths=0.6)
    panel.plot(*accepted.T, "o-", markersize=4)
    panel.set(title="The iterates of BFGS", xlabel="y[0]", ylabel="y[1]")
    figure.savefig(_PLOT.value)
    print(f"The path is in {_PLOT.value}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
