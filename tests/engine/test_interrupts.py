"""Ctrl-C at any line of a blocking call leaves the engine as it was."""

import asyncio
import linecache
import sys
from pathlib import Path

import pytest

import crosslane
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine import feeding
from crosslane.engine.waiting import this_thread
from tests.engine.watching import BOTH, BULK, PATIENCE, QUERIES, assert_close, until_idle

PACKAGE = str(Path(crosslane.__file__).parent)


def is_clean_up(frame, seen):
    """Python takes no signal on the way out of a `with`, or into a `finally`. A tracer could."""
    line, before = (
        linecache.getline(frame.f_code.co_filename, frame.f_lineno - back).strip()
        for back in (0, 1)
    )
    return before == "finally:" or (line.startswith("with ") and frame.f_lineno in seen)


def interrupt(call, done):
    """Stop `call` at the first line that is not in `done`, and return that line, if any.

    A line counts anew on its second visit, when a loop has done part of its work.
    """
    visits, stopped = {}, []

    def on_call(frame, _event, _arg):
        code, seen = frame.f_code, set()

        def on_line(frame, event, _arg):
            if event == "line" and not is_clean_up(frame, seen):
                seen.add(frame.f_lineno)
                line = code.co_filename, frame.f_lineno
                visits[line] = min(visits.get(line, 0) + 1, 2)
                if (place := (*line, visits[line])) not in done:
                    stopped.append(place)
                    raise KeyboardInterrupt
            return on_line

        return on_line if code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        call()
    except KeyboardInterrupt:
        return stopped[0]
    finally:
        sys.settrace(previous)
    assert not stopped, f"the interrupt at {stopped} was swallowed"
    return None


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("plan", "texts"),
    [("cpu", QUERIES[:1]), ("auto", QUERIES[:1]), ("gpu+cpu", BULK[:3])],
    ids=["lone", "routed", "bulk"],
)
def test_an_interrupt_at_each_line(deploy, spawn, monkeypatch, plan, texts):
    if len(texts) > 1:  # so that a few texts are several batches, in two slices
        compile_program = ReferenceBackend.compile
        monkeypatch.setattr(
            ReferenceBackend, "compile", lambda self, program, *_: compile_program(self, program, 1)
        )
        monkeypatch.setattr(feeding, "_slice_stops", lambda texts, *_: [2, len(texts)])
        monkeypatch.setattr(feeding, "_MIN_SLICE", 1)
        monkeypatch.setattr(feeding, "BRIEF", 1)
        texts = [text * 2 for text in texts]
    model = deploy(device=BOTH, plan=plan)
    wanted, done = model.embed(QUERIES[7:8]), set()

    def interrupt_everywhere():
        while place := interrupt(lambda: model.embed(texts), done):
            done.add(place)
            last[:] = place
            assert model.status().queued_tokens == 0
            assert not this_thread.blocking
            assert_close(model.embed(QUERIES[7:8]), wanted)
            until_idle(model)

    last = []
    try:
        spawn(interrupt_everywhere).result(2 * PATIENCE)
    except (AssertionError, TimeoutError) as error:
        error.add_note(f"after an interrupt at {last}")
        raise
    assert len(done) > 100
    assert_close(asyncio.run(model.aembed(QUERIES[7:8], timeout=PATIENCE)), wanted)
