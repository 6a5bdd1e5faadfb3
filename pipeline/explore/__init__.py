"""See a stack, a conversation, and what each layer of a run did."""

from pipeline.explore.drawing import to_html
from pipeline.values.trace import Change, Node, Trace

__all__ = ["Change", "Node", "Trace", "to_html"]
