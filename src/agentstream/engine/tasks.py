"""Subagents and background commands while they run, and the four messages that report on them."""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from agentstream.runtime.tasks import Signal, Task
from agentstream.wire.json import Json, clean

if TYPE_CHECKING:
    from agentstream.engine.agent import Agent

AGENT_TASK, SHELL_TASK = "local_agent", "local_bash"
NOTIFICATION = "task-notification"


class Job:
    """One task. Its body returns a status, `completed` or `failed`, and a summary."""

    def __init__(self, owner: "Agent", kind: str, tool_use_id: str, description: str, background: bool) -> None:
        self.id = ("a" if kind == AGENT_TASK else "b") + secrets.token_hex(8)
        self.owner = owner
        self.kind = kind
        self.tool_use_id = tool_use_id
        self.description = description
        self.background = background
        self.output_file = ""
        self.usage: Callable[[], Json] | None = None
        self.status = "running"
        self.summary = ""
        self.task: Task[None]

    def start(self, body: Callable[[], Awaitable[tuple[str, str]]], **details: object) -> None:
        self.owner.session.tasks.running[self.id] = self
        self._announce(
            "task_started",
            description=self.description,
            task_type=self.kind,
            is_backgrounded=self.background,
            **details,
        )
        self.task = Task(self._run, body)

    def progress(self, tool_name: str) -> None:
        usage = self.usage and self.usage()
        self._announce("task_progress", description=self.description, last_tool_name=tool_name, usage=usage)

    def stop(self, *, notify: bool) -> None:
        """`notify` tells the model, which need not hear of a task that it stopped itself."""
        self.task.cancel()
        self._end("stopped", f"{self.description} was stopped.", notify)

    async def _run(self, body: Callable[[], Awaitable[tuple[str, str]]]) -> None:
        try:
            status, summary = await body()
        except Exception as error:
            status, summary = "failed", clean(f"{self.description} failed with {type(error).__name__}: {error}")
        self._end(status, summary, notify=True)

    def _end(self, status: str, summary: str, notify: bool) -> None:
        session = self.owner.session
        if session.tasks.running.pop(self.id, None) is None:
            return
        self.status, self.summary, usage = status, summary, self.usage and self.usage()
        self.usage = None
        patch = {"status": "killed" if status == "stopped" else status, "end_time": int(time.time() * 1000)}
        session.announce(
            "task_updated", task_id=self.id, patch=patch | ({"error": summary} if status == "failed" else {})
        )
        self._announce("task_notification", status=status, output_file=self.output_file, summary=summary, usage=usage)
        if self.background and notify:
            where = f"\nIts output is in {self.output_file}" if self.kind == SHELL_TASK and self.output_file else ""
            text = f'<task-notification id="{self.id}" status="{status}">\n{summary}{where}\n</task-notification>'
            self.owner.inbox.append({"message": {"content": text}, "origin": {"kind": NOTIFICATION}, "task": self.kind})
        session.tasks.changed.notify()

    def _announce(self, subtype: str, **fields: object) -> None:
        self.owner.session.announce(subtype, task_id=self.id, tool_use_id=self.tool_use_id, **fields)


class Tasks:
    __slots__ = ("changed", "running")

    def __init__(self) -> None:
        self.running: dict[str, Job] = {}
        self.changed = Signal()
        """Notified when a task ends, and whenever else the main agent may have something to do."""

    def count(self, kind: str) -> int:
        return sum(job.kind == kind for job in self.running.values())

    def summaries(self) -> list[Json]:
        """The background tasks, as Stop hooks see them."""
        return [
            {
                "id": job.id,
                "type": "subagent" if job.kind == AGENT_TASK else "shell",
                "status": job.status,
                "description": job.description,
            }
            for job in self.running.values()
            if job.background
        ]

    def stop_all(self, owner: "Agent | None" = None) -> list[Task[None]]:
        """Stop the tasks of one agent, or of all. Returns what to wait for."""
        jobs = [job for job in self.running.values() if owner is None or job.owner is owner]
        for job in jobs:
            job.stop(notify=False)
        return [job.task for job in jobs]
