_target_: sdeid.sampling.uniform.Uniform
budget: null # starting points; null takes the design's
