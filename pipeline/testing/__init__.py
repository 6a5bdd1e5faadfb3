"""Test a middleware alone: no agent, network or async plug-in."""

from pipeline.testing.checking import check_laws
from pipeline.testing.clocks import clock
from pipeline.testing.explaining import BrokenLaw
from pipeline.testing.probing import Probe, context, probe
from pipeline.testing.scripted import Scripted

__all__ = ["BrokenLaw", "Probe", "Scripted", "check_laws", "clock", "context", "probe"]
