"""Numbers about SDEs, true and fitted alike."""
