# @package _global_
# Quadrature paper, Example 4: Figures 10 to 12.
defaults:
  - override /system: pendulum

plots: false
sweep_plots: true
evaluation:
  start: [0.0, 0.0]
  duration: 20.0
  cloud: {mean: [0.0, 0.0], deviation: [0.0, 0.3162], times: [0.5, 1.0, 10.0]}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      learner: likelihood,kramers_moyal,gauss3
      seed: range(3)
