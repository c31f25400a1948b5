# rayleigh_vdp over all that it visits, with D2 as an input: for its density and P-bifurcation.
states: [x1, x2]
inputs: {D2: 0.015}
parameters: {s: 0.03, a: 0.01, q: 0.01, r: 0.98, D1: 0.015}
drift:
  x1: x2
  x2: (s - a * x1^2) * x2 - q * x2^3 - x1 + D2 * x2
diffusion:
  x2: [sqrt(2 * D1) * x1, sqrt(2 * D2) * x2]
walls:
  x1: {low: 0, velocity: x2, restitution: r}
domain: {x1: [0, 6], x2: [-6, 6], D2: [0.005, 0.05]}
design: {starts: 1600, horizon: 0.25}
evaluation:
  start: [1.5, 0.0]
  duration: 10.0
