"""Where to start the paths: one sampler a file, and the loop that samples and fits."""
