# @package _global_
# Quadrature paper, Example 2: Table 3, Figures 3 to 6.
defaults:
  - override /system: kubo

plots: false
sweep_plots: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      learner: simpson,gauss2,gauss3,kramers_moyal
      seed: range(10)
