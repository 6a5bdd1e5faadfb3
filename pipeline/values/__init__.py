"""Frozen data: what goes into a hook point, what comes out, and what is kept."""
