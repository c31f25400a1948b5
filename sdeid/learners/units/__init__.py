"""Fits to many units, whose cost follows the couplings: networks of states, and particles."""
