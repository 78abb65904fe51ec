"""Train a digit classifier whose layers, forward and backward, are the gemm_relu plugin."""

import sys
import timeit
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dlop

Array = NDArray[np.float32]
WIDTHS = (64, 128, 64, 10)
EPOCHS, BATCH, RATE = 40, 32, 0.1


class Network:
    def __init__(self, layer: dlop.library.Op, rng: np.random.Generator) -> None:
        self.layer = layer
        self.weights = [rng.normal(0, n**-0.5, (n, m)).astype(np.float32) for n, m in pairwise(WIDTHS)]
        self.biases = [np.zeros(m, np.float32) for m in WIDTHS[1:]]
        # The scores pass through a ReLU too. Softmax ignores a common shift, which keeps them clear of zero.
        self.biases[-1] += 10

    def activations(self, images: Array) -> list[Array]:
        """The input of each layer, and last the scores."""
        values = [images]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values.append(self.layer(values[-1], weight, bias))
        return values

    def step(self, images: Array, labels: NDArray[np.int64]) -> float:
        """One step of gradient descent on the cross-entropy, which it returns."""
        *inputs, scores = self.activations(images)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        grad = (chances - np.eye(WIDTHS[-1], dtype=np.float32)[labels]) / len(labels)
        for x, weight, bias in reversed(list(zip(inputs, self.weights, self.biases, strict=True))):
            grad, grad_weight, grad_bias = self.layer.vjp(x, weight, bias, grad)
            weight -= RATE * grad_weight
            bias -= RATE * grad_bias
        return float(-np.log(chances[np.arange(len(labels)), labels]).mean())


def main() -> None:
    print("Compiling examples/gemm_relu", flush=True)
    lib = dlop.library.compile(Path(__file__).parent.parent / "gemm_relu")
    print(f"Loaded {lib.gemm_relu}")

    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (pixels / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
    )
    print(f"Training on {len(train_y)} handwritten digits")
    rng = np.random.default_rng(0)
    network = Network(lib.gemm_relu, rng)
    for epoch in range(1, EPOCHS + 1):
        batches = np.array_split(rng.permutation(len(train_y)), len(train_y) // BATCH)
        loss = np.mean([network.step(train_x[batch], train_y[batch]) for batch in batches])
        if epoch == 1 or epoch % 5 == 0:
            print(f"  epoch {epoch:2}/{EPOCHS}  loss {loss:.4f}", flush=True)

    accuracy = np.mean(network.activations(test_x)[-1].argmax(axis=1) == test_y)
    print(f"Held-out accuracy: {accuracy:.1%} on {len(test_y)} digits")

    x, weight, bias = test_x[:1], network.weights[0], network.biases[0]
    for name, call in {
        "gemm_relu": lambda: lib.gemm_relu(x, weight, bias),
        "NumPy": lambda: np.maximum(x @ weight + bias, 0),
    }.items():
        seconds = min(timeit.repeat(call, number=1000, repeat=10)) / 1000
        print(f"Cost of a call, one digit through the first layer: {seconds * 1e6:.2f} us with {name}")
    if accuracy < 0.95:
        sys.exit("The accuracy is below 95%, so something is wrong.")


if __name__ == "__main__":
    main()
