"""The system's certificate authorities for httpx2, which would load them anew for each client, on the event loop."""

import ssl
from functools import cache

import httpx2

from agentstream.runtime.offload import BIG, offload

_load = cache(httpx2.create_ssl_context)


async def system_tls() -> ssl.SSLContext:
    return await offload(0 if _load.cache_info().currsize else BIG, _load)
