"""Real database servers, started for the tests that import these fixtures. They listen on Unix sockets only."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from glob import glob

import pytest


@contextmanager
def _serving(argv, ready, stop, **how):
    """Run a server for the length of a `with` block, which starts once the server has logged `ready`."""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **how) as server:
        try:
            log = ""
            while ready not in log.lower():
                line = server.stdout.readline()
                assert line, f"{argv[0]} did not start:\n{log}"
                log += line
            yield
        finally:
            server.send_signal(stop)


@pytest.fixture(scope="session")
def postgres_url():
    """The connection string of an empty PostgreSQL database."""
    pytest.importorskip("psycopg_pool", reason="the postgres extra is not installed")
    initdb = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed (Debian: postgresql)")
    # Not under tmp_path: a socket's path must be short, and another user may have to reach it.
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as folder:
        how = {"cwd": folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        data = f"{folder}/data"
        create = [initdb, "--no-sync", "--auth=trust", "--encoding=UTF8", "--username=tests", data]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **how)
        postgres = os.path.join(os.path.dirname(os.path.realpath(initdb)), "postgres")
        # Nothing reads the log after the start, so it must stay too short to fill the pipe.
        argv = [postgres, "-D", data, "-k", folder, "-h", "", "-F", "-c", "log_min_messages=log"]
        with _serving(argv, "ready to accept connections", signal.SIGINT, **how):
            yield f"postgresql://tests@/postgres?host={folder}"


@pytest.fixture(scope="session")
def redis_url():
    """The URL of an empty Redis server."""
    pytest.importorskip("redis", reason="the redis extra is not installed")
    if shutil.which("redis-server") is None:
        pytest.skip("Redis is not installed (Debian: redis-server)")
    with tempfile.TemporaryDirectory(prefix="redis-", dir="/tmp") as folder:
        argv = ["redis-server", "--port", "0", "--unixsocket", f"{folder}/socket", "--save", ""]
        with _serving(argv, "ready to accept connections", signal.SIGTERM, cwd=folder):
            yield f"unix://{folder}/socket"
