"""Our stacks inside Google's Agent Development Kit."""

from pipeline.hosts.shared import needing

with needing("adk"):
    from pipeline.hosts.adk.agents import wrap

__all__ = ["wrap"]
