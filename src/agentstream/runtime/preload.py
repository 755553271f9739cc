"""A head start for the first query of a process."""

import asyncio
import importlib
import sys
import threading

from agentstream.runtime.tasks import running_loop


async def begin_importing_aiohttp() -> None:
    """Return once the import is down to `aiohttp.connector`, which spends 30 ms on certificates without the GIL.

    Whatever the caller imports next is then free. Any sooner, and the two would only take turns.
    """
    if "aiohttp" in sys.modules or not isinstance(running_loop(), asyncio.AbstractEventLoop):
        return
    thread = threading.Thread(target=importlib.import_module, args=("aiohttp",))
    thread.start()
    while thread.is_alive() and "aiohttp.connector" not in sys.modules:
        await asyncio.sleep(0.002)
