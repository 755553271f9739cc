"""Whatever goes wrong and wherever the caller leaves: no child, task or warning is left, and the history is valid."""

import gc

from engine import chaos
from support import on_both_loops


@on_both_loops
async def test_random_runs_leave_nothing_behind(model, tmp_path, capfd):
    model.always(chaos.respond)
    await chaos.run_many(model, range(120), tmp_path)
    gc.collect()
    assert len(model.requests) > 120
    assert capfd.readouterr().err == ""
