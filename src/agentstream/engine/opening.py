"""From options to a session that is ready for prompts."""

from agentstream.config.load import load_config
from agentstream.engine.driver import Driver
from agentstream.engine.main_agent import MainAgent
from agentstream.engine.session import Session
from agentstream.engine.turn import Turn, failed
from agentstream.errors import ResultError, SessionError
from agentstream.runtime.outbox import Outbox
from agentstream.types import ClaudeAgentOptions
from agentstream.wire.host import Host


async def open_session(options: ClaudeAgentOptions, host: Host, outbox: Outbox) -> Driver:
    """If this raises or is cancelled, nothing is left open."""
    session = Session(await load_config(options), host, outbox)
    try:
        return Driver(await MainAgent.open(session))
    except BaseException as error:
        session.close()
        if isinstance(error, SessionError):
            from agentstream.sessions.recall import UnknownSessionError

            if isinstance(error, UnknownSessionError):
                # Programs for the official SDK catch this as a ResultError, and then start a new session.
                result = Turn().result(failed("unknown_session", str(error)))
                raise ResultError(str(error), result | {"session_id": options.resume}, exit_code=1) from None
        raise
