# Vegetation biomass under grazing, with a random growth rate of intensity D.
# doi:10.1063/5.0209779, Eq. 16.
states: [x]
inputs: {D: 0.05}
parameters: {s: 0.125, a: 8.0, q: 1.9, c: 1.0, x0: 1.0}
convention: stratonovich
drift:
  x: s * x * (a - x) - q * c * x^2 / (x^2 + x0^2)
diffusion:
  x: sqrt(2 * D) * x
domain: {x: [2.1, 5], D: [0.001, 0.12]}
design: {starts: 1600, horizon: 0.25}
evaluation:
  start: [3.5]
  duration: 2.0
  escape: {between: [2.10, 5.16], over: {D: [0.01, 0.12]}}
