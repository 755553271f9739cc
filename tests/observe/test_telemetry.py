import json
import os
import sys

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from support import collect, on_both_loops, turn

import agentstream as sdk
from agentstream.testing import http_error, reply, text, tool_use

MODEL = "claude-sonnet-4-6"
CHAT = f"chat {MODEL}"


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def named(self, name=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(name)]

    def tree(self, parent=None):
        children = [span for span in self.named() if (span.parent and span.parent.span_id) == parent]
        ordered = sorted(children, key=lambda span: span.end_time)
        return [{span.name: below} if (below := self.tree(span.context.span_id)) else span.name for span in ordered]


@pytest.fixture
def traces(caplog):
    made = Traces()
    sdk.instrument(tracer_provider=made.provider)
    yield made
    sdk.uninstrument()
    assert not caplog.get_records("call")


@on_both_loops
async def test_spans_nest_under_the_callers_and_hold_no_content(model, traces):
    delegate = tool_use("Agent", description="SECRET", prompt="SECRET job", run_in_background=False)
    model.script(
        reply(delegate, usage={"cache_read_input_tokens": 7, "cache_creation_input_tokens": 3}), text("SECRET")
    )
    model.script(tool_use("Bash", command="echo SECRET"), text("SECRET"), when="SECRET job")
    with traces.span("request"):
        summary = await sdk.run("a SECRET", model.options(model=MODEL))

    subagent = {"invoke_agent general-purpose": [CHAT, "execute_tool Bash", CHAT]}
    assert traces.tree() == [{"request": [{"invoke_agent": [CHAT, {"execute_tool Agent": [subagent]}, CHAT]}]}]
    first = traces.named("chat")[0]
    assert first.kind is SpanKind.CLIENT
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.conversation.id": summary.session_id,
        "gen_ai.response.finish_reasons": ("tool_use",),
        "gen_ai.usage.input_tokens": 110,
        "gen_ai.usage.cache_read.input_tokens": 7,
        "gen_ai.usage.cache_write.input_tokens": 3,
        "gen_ai.usage.output_tokens": 20,
    }
    assert {key: first.attributes[key] for key in expected} == expected
    costs = [span.attributes["agentstream.cost_usd"] for span in traces.named("chat")]
    assert costs == [request.cost_usd for request in summary.ledger]
    assert not [span for span in traces.named() if "SECRET" in span.to_json()]


async def test_content_is_recorded_when_asked_for(model, traces):
    sdk.instrument(tracer_provider=traces.provider, capture_content=True)
    model.script(tool_use("Bash", command="echo hi"), text("Done"))
    await sdk.run("go", model.options())
    root, call = traces.named("invoke_agent")[0].attributes, traces.named("execute_tool")[0].attributes
    assert json.loads(root["gen_ai.input.messages"]) == [{"role": "user", "parts": [{"type": "text", "content": "go"}]}]
    assert json.loads(root["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Done"
    assert (call["gen_ai.tool.call.arguments"], call["gen_ai.tool.call.result"]) == ('{"command":"echo hi"}', "hi")


async def test_each_turn_of_a_client_is_under_the_span_that_sent_it(model, traces):
    model.always(text("Hi"))
    async with sdk.ClaudeSDKClient(model.options(model=MODEL)) as client:
        for name in ("first", "second"):
            with traces.span(name):
                await turn(client, name)
    assert traces.tree() == [{name: [{"invoke_agent": [CHAT]}]} for name in ("first", "second")]


async def test_break_still_stops_the_run_and_ends_its_spans(model, traces, tmp_path):
    model.script(tool_use("Bash", command="touch ran"), text("never"))
    async for message in sdk.query(prompt="go", options=model.options(allowed_tools=["Bash"])):
        if isinstance(message, sdk.AssistantMessage):
            break
    await anyio.wait_all_tasks_blocked()
    assert len(model.requests) == 1 and not (tmp_path / "ran").exists()
    ended = traces.named("execute_tool") + traces.named("invoke_agent")
    assert [span.attributes["agentstream.status"] for span in ended] == ["stopped", "stopped"]


async def test_failures_are_marked(model, traces):
    model.script(tool_use("Bash", command="touch refused"), http_error(400))
    await collect("go", model.options())
    failed = [span for span in traces.named() if span.status.status_code is StatusCode.ERROR]
    assert [span.attributes["error.type"] for span in failed] == ["permission_denied", "api_error"]


async def test_off_means_no_spans_and_no_import(model, traces):
    sdk.uninstrument()
    model.always(text("Hi"))
    await sdk.run("go", model.options())
    assert not traces.named()
    code = "import sys, agentstream; agentstream.run_sync('go'); assert 'opentelemetry' not in sys.modules"
    await anyio.run_process([sys.executable, "-c", code], env={**os.environ, **model.env})
