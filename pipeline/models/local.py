"""A model that runs in this process, on transformers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from returns.result import Failure

from pipeline.core.context import Context
from pipeline.core.layer import Outcome
from pipeline.formats.chat import declaration, to_messages
from pipeline.formats.schemas import prompted
from pipeline.formats.settings import own_tools
from pipeline.models.base import TIMEOUT, Bill, BuiltIn, Pieces, as_json
from pipeline.models.local_markup import message_in, settled, text_in
from pipeline.values.extras import require
from pipeline.values.failures import ModelError
from pipeline.values.payloads import ModelRequest, ModelResponse
from pipeline.values.usage import Usage

if TYPE_CHECKING:
    from pipeline.models.local_engine import Engine

_engines: dict[tuple[str, str], "Engine"] = {}
_loading = threading.Lock()
# One generation already uses every core, so calls take turns.
_worker = ThreadPoolExecutor(1, "hookstack-local")


class Local(BuiltIn):
    """A chat model from the Hugging Face Hub or a folder. It needs `hookstack[local]`.

    The first call downloads and loads it, with progress bars. A process keeps one copy of each.

    Args:
        name: A model's id or folder. For tools, it must write calls between `<tool_call>` tags.
        device: Where torch runs it, such as "cuda" or "mps".
        timeout: The most seconds that a call may take, not counting the download and loading.
    """

    provider = "transformers"

    def __init__(
        self,
        name: str = "ibm-granite/granite-4.0-350m",
        *,
        device: str = "cpu",
        timeout: float | None = TIMEOUT,
    ) -> None:
        super().__init__(name, timeout)
        for module in ("torch", "transformers"):
            if find_spec(module) is None:  # They take seconds to import, so `load` does that.
                require(module, "local")
        self._device = device

    def load(self) -> Self:
        """Download and load the model now, blocking, or raise `ModelError`."""
        with _loading:
            if (self.name, self._device) not in _engines:
                try:
                    from pipeline.models.local_engine import Engine

                    _engines[self.name, self._device] = Engine(self.name, self._device)
                except Exception as error:
                    raise ModelError(
                        f"{self.name} could not be loaded ({type(error).__name__}). Check the "
                        "name and, for its first use, the network. See this failure's `cause`.",
                        cause=error,
                    ) from error
        return self

    async def __call__(self, ctx: Context, request: ModelRequest) -> Outcome[ModelResponse]:
        if (self.name, self._device) not in _engines:
            try:
                await asyncio.to_thread(self.load)
            except ModelError as failure:
                return Failure(failure)
        return await super().__call__(ctx, request)

    def _answer(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        pieces = self._generate(prompted(request), streamed, bill)
        return pieces if request.output_schema is None else as_json(pieces)

    async def _generate(self, request: ModelRequest, streamed: bool, bill: Bill) -> Pieces:
        own_tools(request.provider_tools, self.provider)  # There are none, which this logs.
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        # Generation runs ahead of a slow reader, who would otherwise hold up every other call.
        progress = asyncio.Queue[tuple[str, Usage] | None]()

        def go_on(written: str, usage: Usage) -> bool:
            if not abandoned.is_set():
                loop.call_soon_threadsafe(progress.put_nowait, (written, usage))
            return not abandoned.is_set()

        chat = to_messages(request)
        tools = [declaration(tool) for tool in request.tools]
        generate = _engines[self.name, self._device].generate
        job = loop.run_in_executor(_worker, generate, chat, tools, request.settings, go_on)
        job.add_done_callback(lambda _: progress.put_nowait(None))
        written, sent = "", 0
        try:
            while step := await progress.get():
                written, usage = step
                bill.note(usage)
                if streamed and (new := text_in(settled(written))[sent:]):
                    sent += len(new)
                    yield new
            finish = await job
        finally:
            abandoned.set()
            job.cancel()
        message = message_in(settled(written) if finish == "length" else written)
        yield ModelResponse(message, finish_reason=finish)

    def _explain(self, error: Exception) -> ModelError:
        message = f"{self.name} raised {type(error).__name__}. See this failure's `cause`."
        return ModelError(message, cause=error)
