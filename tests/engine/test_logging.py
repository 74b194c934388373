"""The host's log handlers, which must never delay or fail a frame."""

import logging
import threading
from contextlib import contextmanager

import pytest

from flowlane import Context
from tests.support.runs import chain, eventually, lines


@contextmanager
def handling(emit):
    handler, logger = logging.Handler(), logging.getLogger("flowlane")
    handler.emit = emit
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def complains(item, ctx: Context):
    ctx.event("complaint", "warning", about=item)
    return item


def test_frames_go_on_while_a_handler_hangs_and_it_then_gets_every_event():
    release, logged = threading.Event(), []
    hangs = handling(lambda record: release.wait(30) and logged.append(record.getMessage()))
    with hangs, chain(complains).run(range(50)) as run:
        assert [next(run)["n0"] for _ in range(50)] == list(range(50))
        assert logged == []
        release.set()
    assert len(logged) == 50
    assert all(f"about={number} " in message for number, message in enumerate(logged))


@pytest.mark.parametrize("raised", [BrokenPipeError, ValueError, SystemExit])
def test_a_handler_that_raises_fails_nothing(raised, tmp_path):
    def emit(record):
        tried.append(record)
        raise raised

    tried = []
    with handling(emit):
        summary = chain(complains).run(range(20), out=tmp_path).wait()
    assert (summary.state, summary.frames.done, len(tried)) == ("finished", 20, 20)


def test_a_log_that_falls_far_behind_says_what_it_lost_and_the_evidence_loses_nothing(tmp_path):
    release, logged = threading.Event(), []
    hangs = handling(lambda record: release.wait(30) and logged.append(record.getMessage()))
    with hangs, chain(complains).run(range(10_500), out=tmp_path) as run:
        for _ in range(10_500):
            next(run)
        release.set()
        eventually(lambda: logged and "log_overflow" in logged[-1])
    lost = int(logged[-1].rpartition("lost=")[2])
    assert lost >= 10_500 - (len(logged) - 1) > 0
    recorded = lines(tmp_path / "evidence.jsonl", "event")
    assert sum(line["event"] == "complaint" for line in recorded) == 10_500
