"""Optimisers. They see a vector of parameters and a loss, and know nothing of SDEs."""
