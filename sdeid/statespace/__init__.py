"""The state-space model of a recording: an SDE, how it was observed, the filter and smoother."""
