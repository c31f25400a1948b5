# @package _global_
# The published settings. Each learner's file holds its own, under `paper`.
defaults:
  - override /model: mlp
  - override /optimizer: adam

preset: paper
simulation:
  method: ${oc.select:learner.paper.method,null}
  step: ${oc.select:learner.paper.step,null}
