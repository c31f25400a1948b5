"""Algorithm 1 as anyone would first write it: nested autograd and Adam, on the Kubo oscillator."""

import time

import torch

NODES = torch.tensor([0.5 - 15**0.5 / 10, 0.5, 0.5 + 15**0.5 / 10])
WEIGHTS = torch.tensor([5 / 18, 4 / 9, 5 / 18])


def kubo_paths(starts=1200, paths=100):
    """The exact solution at 0, the three nodes and 1: (5, starts, paths, 2)."""
    times = torch.cat([torch.zeros(1), NODES, torch.ones(1)])[:, None, None]
    steps = torch.randn(4, starts, paths) * times.diff(dim=0).sqrt()
    wiener = torch.cat([torch.zeros(1, starts, paths), steps.cumsum(0)])
    first = torch.view_as_complex(8 * torch.rand(starts, 1, 2) - 4)
    return torch.view_as_real(first * torch.exp(1j * (2 * times + 0.3 * wiener)))


def gradient(values, y):
    return torch.autograd.grad(values.sum(), y, create_graph=True)[0]


def flow(slope):
    return torch.stack([-slope[..., 1], slope[..., 0]], dim=-1)


def loss(h0, h1, paths):
    y = paths[1:4].detach().requires_grad_()
    slope = gradient(h1(y), y)
    hessian = torch.stack([gradient(slope[..., j], y) for j in range(2)], dim=-2)
    g = flow(slope)
    f = flow(gradient(h0(y), y) + (hessian * g[..., None, :]).sum(-1) / 2)
    residual = paths[4] - paths[0] - torch.einsum("n,nspd->spd", WEIGHTS, f)
    covariance = torch.einsum("spa,spb->sab", residual, residual) / paths.shape[2]
    noise = torch.einsum("n,nspa,nspb->sab", WEIGHTS, g, g) / paths.shape[2]
    return (
        residual.mean(1).square().sum(1).mean() + (covariance - noise).square().sum((1, 2)).mean()
    )


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def seconds_an_epoch(epochs=50, warm_up=3):
    torch.manual_seed(0)
    paths, h0, h1 = kubo_paths(), network(), network()
    optimizer = torch.optim.Adam([*h0.parameters(), *h1.parameters()], lr=1e-3)
    for epoch in range(warm_up + epochs):
        if epoch == warm_up:
            began = time.perf_counter()
        optimizer.zero_grad()
        loss(h0, h1, paths).backward()
        optimizer.step()
    return (time.perf_counter() - began) / epochs


if __name__ == "__main__":
    print(seconds_an_epoch())
