"""The tables that a batch and its workers share, beside those of the session store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from psycopg_pool import AsyncConnectionPool

from agentstream.errors import CLIConnectionError, ConfigurationError

CONNECTIONS = 10
# JSON is kept as text, since `jsonb` refuses NUL.
_SCHEMA = """
SELECT pg_advisory_xact_lock(hashtext('agentstream_batches'));
CREATE TABLE IF NOT EXISTS agentstream_batches (
    id TEXT PRIMARY KEY, options TEXT, budget FLOAT8, spent FLOAT8 NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS agentstream_jobs (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    batch TEXT NOT NULL REFERENCES agentstream_batches ON DELETE CASCADE, id TEXT NOT NULL,
    job TEXT, result TEXT, status TEXT, collected BOOLEAN NOT NULL DEFAULT false,
    attempt INT NOT NULL DEFAULT 0, logged INT NOT NULL DEFAULT 0, cost FLOAT8 NOT NULL DEFAULT 0, UNIQUE (batch, id));
CREATE TABLE IF NOT EXISTS agentstream_logs (
    job BIGINT REFERENCES agentstream_jobs ON DELETE CASCADE, position INT, lines BYTEA NOT NULL,
    PRIMARY KEY (job, position));
CREATE TABLE IF NOT EXISTS agentstream_holds (
    id UUID PRIMARY KEY, batch TEXT NOT NULL REFERENCES agentstream_batches ON DELETE CASCADE,
    usd FLOAT8 NOT NULL, least_usd FLOAT8 NOT NULL, expires TIMESTAMPTZ NOT NULL);
"""


class Database:
    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        self.pool = pool

    async def rows(self, statement: str, *parameters: Any) -> list[Any]:
        """Run one statement, as a transaction of its own."""
        async with self.pool.connection() as connection:
            return await rows_of(connection, statement, *parameters)


async def rows_of(connection: psycopg.AsyncConnection[Any], statement: str, *parameters: Any) -> list[Any]:
    cursor = await connection.execute(statement.encode(), parameters)
    return await cursor.fetchall() if cursor.description else []


@asynccontextmanager
async def open_database(source: str) -> AsyncIterator[Database]:
    try:
        psycopg.conninfo.conninfo_to_dict(source)
    except psycopg.Error:
        # The driver's message quotes the string, password and all.
        raise ConfigurationError("The database must be given as postgresql://user:password@host/name") from None

    async def check(connection: psycopg.AsyncConnection[Any]) -> None:
        try:
            await pool.check_connection(connection)
        except psycopg.Error:
            # A restart breaks them all. Left to find that out one by one, the pool doubles its wait after each.
            await pool.check()
            raise

    try:
        # A pool hides the cause of a failure to connect behind its timeout. This connection shows it at once.
        async with await psycopg.AsyncConnection.connect(source) as connection:
            if await rows_of(connection, "SELECT to_regclass('agentstream_holds')") == [(None,)]:
                await connection.execute(_SCHEMA)
        pool: AsyncConnectionPool[Any] = AsyncConnectionPool(
            source, min_size=1, max_size=CONNECTIONS, kwargs={"autocommit": True}, check=check, open=False
        )
        async with pool:
            yield Database(pool)
    except psycopg.Error as error:
        raise CLIConnectionError(f"The batch's database failed: {error}") from None
