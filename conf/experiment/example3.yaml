# @package _global_
# Quadrature paper, Example 3: Table 4, Figures 7 to 9.
defaults:
  - override /system: pendulum

plots: false
sweep_plots: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      learner: simpson,gauss2,gauss3
      seed: range(10)
