"""Each provider's wire format, read and written in one place for models and hosts. No I/O.

`chat`, `responses` and `anthropic` work on plain JSON. `gemini` and `adk` work on the SDK types
that their hosts hand us, and importing them imports those SDKs.
"""

from pipeline.formats.errors import failure_of

__all__ = ["failure_of"]
