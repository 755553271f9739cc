"""Fixtures for pytest, which finds this module by its entry point. Nothing more is imported until one is used."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from agentstream import testing

if TYPE_CHECKING:
    from agentstream.testing import Recorder, Replay, ScriptedModel


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "run tests that use `recorded_model` against the real model, and write their recordings"
    parser.getgroup("agentstream").addoption("--record-model", action="store_true", help=description)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "recorded_model(ignore=[...], folders={...}): what may differ in a replay")


@pytest.fixture
def scripted_model() -> Iterator["ScriptedModel"]:
    """A model that follows the test's script. The test fails if it sends a history that the API would refuse."""
    with testing.ScriptedModel() as model:
        yield model
    if model.refusals:
        pytest.fail(f"The API would have refused a request: {model.refusals[0]}", pytrace=False)


@pytest.fixture
def recorded_model(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator["Recorder | Replay"]:
    """Replays recordings/MODULE/TEST.json, beside the test's file. `--record-model` writes it."""
    name = re.sub(r"[^\w.=+-]+", "_", request.node.nodeid.partition("::")[2]).strip("_")
    path = request.path.parent / "recordings" / request.path.stem / f"{name}.json"
    recording = request.config.getoption("--record-model")
    if not recording and not path.exists():
        pytest.fail(f"There is no {path}. Run this test once with --record-model and a key.", pytrace=False)
    marker = request.node.get_closest_marker("recorded_model")
    settings = dict(marker.kwargs) if marker else {}
    settings["folders"] = {"tmp_path": tmp_path, **settings.get("folders", {})}
    try:
        with (testing.Recorder if recording else testing.Replay)(path, **settings) as model:
            yield model
    except testing.Drift as drift:
        raise pytest.fail.Exception(f"{drift}\nIf that is intended, use --record-model.", pytrace=False) from None
