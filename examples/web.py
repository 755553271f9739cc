"""An agent behind a web page, streamed as server-sent events. When the browser goes away, the run stops.

    pip install fastapi uvicorn
    python examples/web.py        # then open http://127.0.0.1:8000

There is no login: whoever reaches the port spends your key and reads this directory. Add your own before you expose it.
"""

import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, StreamingResponse

from agentstream import ClaudeAgentOptions, ClaudeSDKError, query, to_json

PAGE = """<!doctype html>
<meta charset="utf-8"><title>Ask the agent</title>
<body style="max-width: 44rem; margin: 2rem auto; font: 16px/1.5 system-ui">
<form><input name="prompt" size="50" required autofocus> <button>Ask</button> <button type="reset">Stop</button></form>
<pre style="white-space: pre-wrap"></pre>
<script>
const form = document.querySelector("form"), output = document.querySelector("pre");
let controller;

function show(frame) {
  if (frame.event?.delta?.text) output.append(frame.event.delta.text);
  if (frame.type === "assistant")
    for (const block of frame.message.content) if (block.type === "tool_use") output.append(`\\n[${block.name}]\\n`);
  if (frame.type === "result") output.append(`\\n\\n$${frame.total_cost_usd.toFixed(4)}`);
  if (frame.type === "error") output.append(`\\n${frame.message}`);
}

form.onreset = () => controller?.abort();
form.onsubmit = async (event) => {
  event.preventDefault();
  controller?.abort();
  controller = new AbortController();
  output.replaceChildren();
  const response = await fetch("runs", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ prompt: form.prompt.value }),
    signal: controller.signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\\n\\n");
    rest = events.pop();
    for (const each of events) show(JSON.parse(each.slice("data: ".length)));
  }
};
</script>
"""


def create_app(options: ClaudeAgentOptions) -> FastAPI:
    app = FastAPI()
    # Other sites can neither post JSON here nor, with this, pass themselves off as this host.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    async def events(prompt: str) -> AsyncIterator[str]:
        # The server cancels this generator when the connection closes. That alone stops the run and its commands.
        try:
            async for message in query(prompt=prompt, options=options):
                yield f"data: {to_json(message)}\n\n"
        except ClaudeSDKError as error:
            yield f"data: {json.dumps({'type': 'error', 'message': str(error)})}\n\n"

    @app.get("/")
    async def page() -> HTMLResponse:
        return HTMLResponse(PAGE)

    @app.post("/runs")
    async def start(prompt: Annotated[str, Body(embed=True, min_length=1)]) -> StreamingResponse:
        return StreamingResponse(events(prompt), media_type="text/event-stream", headers={"cache-control": "no-store"})

    return app


if __name__ == "__main__":
    import uvicorn

    read_only = ClaudeAgentOptions(tools=["Read", "Glob", "Grep"], include_partial_messages=True, max_budget_usd=1)
    uvicorn.run(create_app(read_only))
