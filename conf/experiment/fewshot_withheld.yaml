# @package _global_
# Few-shot paper, Figure 12: true residuals, with a share of them withheld.
defaults:
  - override /system: grazing
  - override /learner: spinode

plots: false
sweep_plots: true
sampler:
  residual: truth
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      system: grazing,rayleigh_vdp
      sampler: random,rmas
      sampler.withheld: 0.0,0.5,0.95
      seed: range(5)
