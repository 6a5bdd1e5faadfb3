"""Test a middleware alone: no agent, network or async plug-in."""

from pipeline.testing.probing import Probe, context, probe
from pipeline.testing.scripted import Scripted

__all__ = ["Probe", "Scripted", "context", "probe"]
