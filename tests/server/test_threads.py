import asyncio
import threading

from instance_manager.server import threads


def test_the_log_says_where_a_thread_is_stuck(monkeypatch, caplog):
    monkeypatch.setattr(threads, "_STOP_SECONDS", 0)
    entered, release = threading.Event(), threading.Event()

    def a_hanging_plug_in(stop):
        entered.set()
        release.wait(60)

    async def run():
        async with threads.in_thread(a_hanging_plug_in):
            entered.wait(60)

    asyncio.run(run())
    release.set()

    assert "in a_hanging_plug_in" in caplog.text
