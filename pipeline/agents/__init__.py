"""Our own agent loop. Its public names import from `pipeline`."""
