# A Rayleigh-Van der Pol oscillator with impacts. Both noises drive the velocity.
# doi:10.1063/5.0209779, Eq. 18.
states: [x1, x2]
parameters: {s: 0.03, a: 0.01, q: 0.01, r: 0.98, D1: 0.015, D2: 0.015}
drift:
  x1: x2
  x2: (s - a * x1^2) * x2 - q * x2^3 - x1 + D2 * x2
diffusion:
  x2: [sqrt(2 * D1) * x1, sqrt(2 * D2) * x2]
walls:
  x1: {low: 0, velocity: x2, restitution: r}
domain: {x1: [1, 3], x2: [-3, -1]}
design: {starts: 1600, horizon: 0.25}
evaluation:
  start: [2.7, -1.1]
  duration: 0.7 # the path then leaves the domain
