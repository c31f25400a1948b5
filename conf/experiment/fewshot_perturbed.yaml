# @package _global_
# Few-shot paper, Figures 9 to 11: perturbed starts.
defaults:
  - override /system: grazing
  - override /learner: spinode

plots: false
sweep_plots: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      system: grazing,rayleigh_vdp
      sampler: random,rmas,variance
      design.perturbation: 0.25,0.5
      seed: range(10)
