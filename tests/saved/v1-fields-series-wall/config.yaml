mode: train
run: null
seed: 0
device: cpu
plots: false
sweep_plots: false
score: rmse
preset: smoke
system:
  states:
  - x1
  - x2
  inputs:
    D2: 0.015
  parameters:
    s: 0.03
    a: 0.01
    q: 0.01
    r: 0.98
    D1: 0.015
  drift:
    x1: x2
    x2: (s - a * x1^2) * x2 - q * x2^3 - x1 + D2 * x2
  diffusion:
    x2:
    - sqrt(2 * D1) * x1
    - sqrt(2 * D2) * x2
  walls:
    x1:
      low: 0
      velocity: x2
      restitution: r
  domain:
    x1:
    - 0
    - 6
    x2:
    - -6
    - 6
    D2:
    - 0.005
    - 0.05
  design:
    starts: 1600
    horizon: 0.25
  evaluation:
    start:
    - 1.5
    - 0.0
    duration: 10.0
learner:
  _target_: sdeid.learners.spinode.Spinode
  hamiltonian: true
  steps: 25
  sigma_lambda: null
  centre_weight: 0.0
  skewed: true
  paper:
    skewed: false
    hamiltonian: false
    sigma_lambda: 1.0
    centre_weight: 2.999999
    width: 150
    depth: 2
    epochs: 10
    learning_rate: 0.001
    batch_size: 32
    method: euler
    step: 0.01
model:
  _target_: sdeid.models.smooth.Smooth
  max_terms: 15
optimizer:
  _target_: sdeid.optim.levenberg_marquardt.LevenbergMarquardt
  iterations: 30
  tolerance: 0.2
sampler:
  _target_: sdeid.sampling.uniform.Uniform
  budget: 100
  initial: null
  batch: null
  threshold: null
  residual: data
  withheld: 0.0
design:
  paths: 16
  horizon: null
  fractions: null
  shared: false
  perturbation: null
simulation:
  method: null
  step: null
evaluation:
  region: null
  start: null
  duration: 2.0
  cloud: null
  escape: null
  density: null
