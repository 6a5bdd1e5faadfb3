"""The notebook protocol. The drawing itself is loaded only when a notebook asks for it."""

from importlib import import_module


class Drawn:
    """A value that draws itself in a notebook."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        html: str = import_module("pipeline.explore").to_html(self)
        return html
