"""Draws Grad-CAM (Selvaraju et al., arXiv 1610.02391) for a layer inside a nested Keras model.

Each picture holds a ring and a cross, or one of them. The model learns to say which are there, and
each class's map shows where it looked. Nothing in the model is changed or rebuilt for that.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from matplotlib.figure import Figure

import jaxharvest as jh

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it when it is imported.
import keras

_PLOT = flags.DEFINE_string("heatmaps", "grad_cam.png", "Where to write the plot.")
SIZE, SIDE = 28, 7
_ROWS, _COLUMNS = np.mgrid[:SIDE, :SIDE] - SIDE // 2
SHAPES = {"ring": abs(np.hypot(_ROWS, _COLUMNS) - 2.6) < 0.7, "cross": abs(_ROWS) == abs(_COLUMNS)}


def pictures(rng, present):
    """Returns images, and for each shape a mask of its quarter. `present` is `[image, shape]`."""
    images = rng.normal(0, 0.1, (len(present), SIZE, SIZE, 1)).astype(np.float32)
    masks, half = np.zeros((*present.shape, SIZE, SIZE), bool), SIZE // 2
    for image, mask, row in zip(images, masks, present, strict=True):
        for i, (quarter, shape) in enumerate(
            zip(rng.permutation(4), SHAPES.values(), strict=False)
        ):
            top, left = half * np.array(divmod(quarter, 2))
            mask[i, top : top + half, left : left + half] = True
            y, x = rng.integers(1, half - SIDE, 2) + np.array([top, left])
            image[y : y + SIDE, x : x + SIDE, 0] += row[i] * shape
    return images, masks


def make_model():
    def convolution(name, **options):
        return keras.layers.Conv2D(16, 5, padding="same", activation="relu", name=name, **options)

    backbone = keras.Sequential(
        [convolution("edges", strides=2), convolution("parts")], name="backbone"
    )
    images = keras.Input((SIZE, SIZE, 1))
    features = keras.layers.GlobalAveragePooling2D()(backbone(images))
    return keras.Model(images, keras.layers.Dense(len(SHAPES))(features), name="classifier")


def grad_cam(model, layer, images, label):
    """`[image, row, column]`: the layer's channels, weighted by the gradient of a logit."""
    tapped = jh.tap(model, layer)
    _, reaps, grads = jh.reap_grads(lambda x: tapped(x)[:, label].sum())(images)
    weights = grads[layer].mean((1, 2), keepdims=True)
    heat = jax.nn.relu((weights * reaps[layer]).sum(-1))
    return jax.image.resize(heat, images.shape[:3], "linear")


def main(_):
    keras.utils.set_random_seed(0)
    rng, model = np.random.default_rng(0), make_model()
    labels = rng.integers(2, size=(2048, len(SHAPES))).astype(np.float32)
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(pictures(rng, labels)[0], labels, epochs=4, verbose=0)

    images, masks = pictures(rng, np.ones((64, len(SHAPES))))
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for label, (name, panels) in enumerate(zip(SHAPES, figure.subplots(2, 6), strict=True)):
        heat = grad_cam(model, "classifier/backbone/parts", images, label)
        peaks = heat == heat.max((1, 2), keepdims=True)
        hits = jnp.mean(~(peaks & ~masks[:, label]).any((1, 2)))
        print(f"The map for {name!r} peaks in that shape's quarter in {hits:.0%} of new pictures.")
        for panel, image, overlay in zip(panels, images, heat, strict=False):
            panel.imshow(image, cmap="gray")
            panel.imshow(overlay, cmap="inferno", alpha=0.6)
            panel.set(xticks=[], yticks=[])
        panels[0].set_ylabel(name)
    figure.savefig(_PLOT.value)
    print(f"The maps are in {_PLOT.value}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
