"""The life of a session: waiting for something to do, taking turns, and ending."""

import math

import anyio

from agentstream.engine.intake import take_prompts
from agentstream.engine.main_agent import MainAgent
from agentstream.engine.tasks import AGENT_TASK, NOTIFICATION
from agentstream.wire.json import Json
from agentstream.wire.prompts import is_blank

DEFAULT_BACKGROUND_WAIT_MS = 600_000


class Driver:
    def __init__(self, main: MainAgent) -> None:
        self.main = main
        self.session = main.session
        self._input_ended = False
        self._stopping = False
        self._frames: list[Json] | None = None
        """The prompts of the turn that is running or about to. None between turns."""
        self._scope: anyio.CancelScope | None = None
        self.began_with_deferred_call = main.deferred is not None
        if main.deferred:
            self._schedule([])

    @property
    def busy(self) -> bool:
        return self._frames is not None

    def submit(self, frame: Json) -> None:
        if self._frames == [] and is_blank(frame):
            return  # `query()` must be given some prompt, even just to take up a deferred call.
        if self._frames is None and not self.main.agent.inbox and "SessionStart" not in self.session.hooks:
            self._schedule([frame])
        else:
            self.main.agent.inbox.append(frame)
            self._scope = self._scope or anyio.CancelScope()
        self.session.tasks.changed.notify()

    def end_input(self) -> None:
        self._input_ended = True
        self.session.tasks.changed.notify()

    def interrupt(self) -> None:
        """End the current turn, even if it has been asked for and has not begun."""
        if self._scope is not None:
            self._scope.cancel()

    def stop(self) -> None:
        self._stopping = True
        self.interrupt()
        self.session.tasks.changed.notify()

    def owes_a_result(self) -> bool:
        """Whether a background subagent is yet to be heard from, or its report to be answered."""
        waiting = [*(self._frames or ()), *self.main.agent.inbox]
        return (
            self.session.tasks.count(AGENT_TASK) > 0
            or any(frame.get("task") == AGENT_TASK for frame in waiting)
            or any(
                frame["type"] == "result" and frame.get("origin", {}).get("kind") == NOTIFICATION
                for frame in self.session.outbox.frames
            )
        )

    async def run(self) -> None:
        main, session = self.main, self.session
        await main.begin()
        while await self._next_turn():
            assert self._frames is not None and self._scope is not None
            session.set_state("running")
            await main.take_turn(self._frames, self._scope)
            self._frames, self._scope = None, anyio.CancelScope() if main.agent.inbox else None
            if not main.agent.inbox and not session.tasks.count(AGENT_TASK):
                session.set_state("idle")
        await main.end("other")

    def _schedule(self, frames: list[Json]) -> None:
        self._frames, self._scope = frames, self._scope or anyio.CancelScope()

    async def _next_turn(self) -> bool:
        """Wait until there is a turn to take, or none can come."""
        tasks = self.session.tasks
        while not self._stopping:
            agent = self.main.agent
            if self._frames is None and agent.inbox:
                self._schedule(take_prompts(agent) or [agent.inbox.pop(0)])
            if self._frames is not None:
                return True
            if not self._input_ended or tasks.count(AGENT_TASK):
                await tasks.changed.wait()
            elif not tasks.running:
                break
            else:
                # Only commands are left, and one of them may be a server that never ends.
                with anyio.move_on_after(self._background_wait()) as wait:
                    await tasks.changed.wait()
                if wait.cancelled_caught:
                    break
        return False

    def _background_wait(self) -> float:
        given = self.session.config.env.get("CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS", "")
        return (int(given) if given.isdigit() else DEFAULT_BACKGROUND_WAIT_MS) / 1000 or math.inf
