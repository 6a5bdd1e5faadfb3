"""All that does not depend on the host. An adapter builds on this, and only translates."""

from pipeline.hosts.shared.calls import HostCall, declared, no_tool
from pipeline.hosts.shared.checks import check, needing
from pipeline.hosts.shared.history import INTERRUPTED, answered, without_refusals
from pipeline.hosts.shared.keeping import Documents, NoServices, packed, unpacked
from pipeline.hosts.shared.originals import Beside, Originals, restored
from pipeline.hosts.shared.state import Invocation
from pipeline.hosts.shared.streams import Emit, blocking, relayed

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
