"""The grazing grid as anyone would first simulate it: Euler steps in NumPy, one start at a time."""

import itertools

import numpy as np


def simulate_grid(paths=10_000, steps=25, dt=0.01):
    rng, moments = np.random.default_rng(0), []
    for start, noise in itertools.product(np.linspace(2.1, 5, 40), np.linspace(0.001, 0.12, 40)):
        x = np.full(paths, start)
        for _ in range(steps):
            drift = 0.125 * x * (8 - x) - 1.9 * x**2 / (x**2 + 1) + noise * x
            x = x + drift * dt + np.sqrt(2 * noise * dt) * x * rng.standard_normal(paths)
            moments.append((x.mean(), x.var()))
    return np.array(moments)
