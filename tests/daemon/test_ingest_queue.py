import asyncio
import threading

import pytest

from stepwatch import StepwatchError
from stepwatch.daemon.http.ingest_queue import MOST_WAITING_BYTES, Lane


def test_a_full_lane_turns_work_away_until_it_has_caught_up():
    async def scenario():
        lane, may_finish = Lane("test"), threading.Event()
        slow = asyncio.create_task(lane.take(MOST_WAITING_BYTES, may_finish.wait))
        await asyncio.sleep(0)
        try:
            with pytest.raises(StepwatchError, match="faster than"):
                await asyncio.wait_for(lane.take(1, list), 30)
        finally:
            may_finish.set()
        return await slow, await lane.take(MOST_WAITING_BYTES, list)

    assert asyncio.run(scenario()) == (True, [])
