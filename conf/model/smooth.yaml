_target_: sdeid.models.smooth.Smooth
max_terms: 300 # for each function
