# @package _global_
# Quadrature paper, Example 5: Figure 13.
defaults:
  - override /system: rational

plots: false
sweep_plots: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      learner: kramers_moyal,gauss3
      seed: range(3)
