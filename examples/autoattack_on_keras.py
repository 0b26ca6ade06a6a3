"""Unmodified pyautoattack on a Keras model, trained here on scikit-learn's digits."""

import keras
import pyautoattack
import torch
from sklearn.datasets import load_digits

import advhub

pixels, labels = load_digits(return_X_y=True)
pixels = pixels.reshape(-1, 8, 8, 1).astype("float32")  # from 0 to 16
keras.utils.set_random_seed(0)
network = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Flatten(),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(10, "softmax"),
    ]
)
network.compile("adam", "sparse_categorical_crossentropy")
network.fit(pixels[100:], labels[100:], epochs=10, verbose=0)

model = advhub.load_model(network, input_range=(0, 16), device="cpu")  # now a torch module
x = torch.tensor(pixels[:100]).permute(0, 3, 1, 2) / 16
y = torch.tensor(labels[:100])
_, predictions = pyautoattack.AutoAttack(model, eps=0.25, seed=0).run_standard_evaluation(x, y)
print(
    f"Clean: {(model(x).argmax(1) == y).float().mean():.0%}. Robust: {(predictions == y).float().mean():.0%}."
)
