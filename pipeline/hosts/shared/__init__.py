"""All that does not depend on the host. An adapter builds on this, and only translates."""

from pipeline.hosts.shared.calls import HostCall, declared, no_tool
from pipeline.hosts.shared.checks import check, needing
from pipeline.hosts.shared.state import Invocation
from pipeline.hosts.storage import Documents, NoServices, packed, unpacked
from pipeline.hosts.streams import Emit, blocking, relayed
from pipeline.hosts.translation import (
    INTERRUPTED,
    Beside,
    Originals,
    answered,
    restored,
    without_refusals,
)

__all__ = [
    "INTERRUPTED",
    "Beside",
    "Documents",
    "Emit",
    "HostCall",
    "Invocation",
    "NoServices",
    "Originals",
    "answered",
    "blocking",
    "check",
    "declared",
    "needing",
    "no_tool",
    "packed",
    "relayed",
    "restored",
    "unpacked",
    "without_refusals",
]
