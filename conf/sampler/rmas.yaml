defaults:
  - uniform
  - _self_

_target_: sdeid.sampling.rmas.RMAS
budget: 100
smoke: {budget: 16}
