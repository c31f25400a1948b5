# grazing on the smaller domain that the few-shot paper's Figures 3 and 4 show.
defaults:
  - grazing
  - _self_

inputs: {D: 0.013}
domain: {x: [2, 4], D: [0.010, 0.015]}
evaluation:
  start: [3.0]
  escape: null
