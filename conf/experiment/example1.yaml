# @package _global_
# Quadrature paper, Example 1: Table 2, Figures 1 and 2. Its h is half the horizon.
defaults:
  - override /system: harmonic

plots: false
sweep_plots: true
evaluation:
  duration: 400.0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      learner: shnn,simpson,gauss2,gauss3
      design.horizon: 1.6,0.8
