"""Fits a Keras model in each of the ways that its arguments name, and prints what Keras itself has logged."""

import json
import os
import sys

os.environ.update(KERAS_BACKEND="torch", KERAS_HOME="keras_home", KERAS_TORCH_DEVICE="cpu")

import keras
import numpy as np

import stepwatch


def fit(way):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16" if way == "dynamic scale" else "float32")
    x = np.random.randn(128, 6).astype("float32")
    y = x[:, :3].argmax(1)
    if way == "bad samples":
        x[29, 2], y[77] = np.nan, 3
    optimizer = keras.optimizers.Adam(0.01, loss_scale_factor=128 if way == "constant scale" else None)
    if way == "dynamic scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**19)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, activation="softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    losses = model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0).history["loss"]
    return {"losses": losses, "updates": int(optimizer.iterations), "weights": model.get_weights()[0].tolist()}


results = {}
for way in sys.argv[1:]:
    with stepwatch.watch(name=way, on_fault="recover"):
        watched = fit(way)
    results[way] = {"watched": watched, "bare": None if way == "bad samples" else fit(way)}
print(json.dumps(results))
