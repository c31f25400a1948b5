defaults:
  - uniform
  - _self_

_target_: sdeid.sampling.chebyshev.Chebyshev
