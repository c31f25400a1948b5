_target_: sdeid.models.smooth.Smooth
max_terms: ${default:} # for each function
