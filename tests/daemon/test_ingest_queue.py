import asyncio
import threading

import pytest

from stepwatch import StepwatchError
from stepwatch.daemon.http.ingest_queue import MOST_WAITING_BYTES, IngestQueue


def test_a_full_queue_turns_work_away_until_it_has_caught_up():
    async def scenario():
        queue, may_finish = IngestQueue("test"), threading.Event()
        slow = asyncio.create_task(queue.take(MOST_WAITING_BYTES, may_finish.wait))
        await asyncio.sleep(0)
        try:
            with pytest.raises(StepwatchError, match="faster than"):
                await asyncio.wait_for(queue.take(1, list), 30)
        finally:
            may_finish.set()
        return await slow, await queue.take(MOST_WAITING_BYTES, list)

    assert asyncio.run(scenario()) == (True, [])
