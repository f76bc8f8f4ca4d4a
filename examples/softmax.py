"""A softmax classifier in numpy, for the examples that need a model."""

import numpy as np


class Softmax:
    def __init__(self, pixels, classes=10):
        self.weights = np.zeros((pixels + 1, classes), np.float32)  # The last row is the bias.

    def inputs(self, images):
        return np.asarray(images, np.float32).reshape(-1, len(self.weights) - 1) / 255 - 0.25

    def logits(self, inputs):
        return inputs @ self.weights[:-1] + self.weights[-1]

    def predict(self, images):
        return self.logits(self.inputs(images)).argmax(axis=1)

    def step(self, images, labels):
        inputs = self.inputs(images)
        logits = self.logits(inputs)
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        rate = 4 / np.sqrt(inputs.shape[1]) / len(labels)
        self.weights[:-1] -= rate * (inputs.T @ errors)
        self.weights[-1] -= rate * errors.sum(axis=0)
