defaults:
  - gauss3
  - _self_

rule: gauss2
