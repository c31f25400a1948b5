seed: 0
device: cpu
learner:
  _target_: sdeid.learners.transition.learner.Transition
  hamiltonian: true
  order: null
  exposure: null
  measurement_noise: null
  period: null
  trend: null
  resolution: null
  clipping: null
  hidden: null
  regimes: null
  jumps: null
  outliers: null
  volatility: null
  vary: null
model:
  sparse:
    _target_: sdeid.models.sparse.Sparse
    degree: null
    noise_degree: 2
    harmonics: 3
    terms: []
  smooth:
    _target_: sdeid.models.smooth.Smooth
    max_terms: 300
  mlp:
    _target_: sdeid.models.mlp.MLP
    width: 32
    depth: 1
    activation: tanh
    initialisation: scaled
optimizer:
  _target_: sdeid.optim.levenberg_marquardt.LevenbergMarquardt
  iterations: 30
  tolerance: 0.2
mode: train
run: null
plots: false
sweep_plots: false
plot_formats: []
score: null
preset: default
data: tracks.csv
dt: null
columns:
  time: null
  state: null
  track: null
  inputs: null
  group: null
  error: null
layout: null
sep: null
decimal: null
skiprows: 0
timezone: null
metres: false
angles: null
hamiltonian: false
forces: false
potential: false
noises: null
order: null
exposure: null
measurement_noise: null
resolution: null
clipping: null
period: null
trend: null
hidden: null
regimes: null
jumps: null
outliers: null
volatility: null
vary: null
interacting: true
walls: null
periodic:
  x: 4
  y: 4
filled: null
shared_motion: null
conserved: null
horizon: null
paths: 1000
domain: null
starts: null
quantities: null
source: null
target: null
before: null
at: null
system: {}
sampler:
  _target_: sdeid.sampling.uniform.Uniform
  budget: null
  initial: null
  batch: null
  threshold: null
  residual: data
  withheld: 0.0
design:
  paths: null
  horizon: null
  fractions: null
  steps: null
  shared: false
  perturbation: null
  noise: null
  graded: null
  common_noise: null
simulation:
  method: null
  step: null
evaluation:
  region: null
  start: null
  duration: null
  cloud: null
  escape: null
  density: null
  time: null
  long_time: null
  held_out: null
