_target_: sdeid.sampling.uniform.Uniform
budget: null # starting points in all; null takes the design's
initial: null # before the first fit; set it to take a fixed sampler's starts in rounds
batch: null # in each later round; null is a fifth of those so far, or for rmas every peak
threshold: null # stop early once the RMS residual is below this
residual: ${default:} # data, or truth, the paper's
withheld: ${default:} # the share of the true residuals that are unknown
