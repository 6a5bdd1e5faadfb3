"""Test a middleware alone, score it, and try it on history: no agent, network or async plug-in."""

from pipeline.testing.backtesting import Backtest, Finding, backtest
from pipeline.testing.checking import BrokenLaw, check_laws
from pipeline.testing.clocks import clock
from pipeline.testing.evaluating import Evaluation, evaluate
from pipeline.testing.probing import Probe, context, probe
from pipeline.testing.scripted import Scripted

__all__ = [
    "Backtest",
    "BrokenLaw",
    "Evaluation",
    "Finding",
    "Probe",
    "Scripted",
    "backtest",
    "check_laws",
    "clock",
    "context",
    "evaluate",
    "probe",
]
