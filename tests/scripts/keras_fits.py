"""Fits a Keras model in each of the ways that its arguments name, and prints what Keras itself has logged."""

import json
import os
import sys

os.environ.update(KERAS_BACKEND="torch", KERAS_HOME="keras_home", KERAS_TORCH_DEVICE="cpu")

import keras
import numpy as np
import torch

import stepwatch


class TakingTurns(keras.Sequential):
    """Like a GAN, it has two optimizers and makes two updates for each batch."""

    def train_step(self, batch):
        losses = []
        for optimizer in self.own_optimizers:
            self.zero_grad()
            losses.append(self.compute_loss(y=batch[1], y_pred=self(batch[0])))
            losses[-1].backward()
            with torch.no_grad():
                optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
        self.metrics[0].update_state(losses[0].detach())
        return {"loss": self.metrics[0].result()}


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
    kind = TakingTurns if way == "turns" else keras.Sequential
    model = kind([keras.Input((6,)), keras.layers.Dense(3, activation="softmax")])
    model.own_optimizers = optimizer, keras.optimizers.SGD(0.3)
    model.compile("sgd" if way == "turns" else optimizer, "sparse_categorical_crossentropy")
    losses = model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0).history["loss"]
    return {"losses": losses, "updates": int(optimizer.iterations), "weights": model.get_weights()[0].tolist()}


results = {}
for way in sys.argv[1:]:
    with stepwatch.watch(name=way, on_fault="recover"):
        watched = fit(way)
    results[way] = {"watched": watched, "bare": None if way == "bad samples" else fit(way)}
print(json.dumps(results))
