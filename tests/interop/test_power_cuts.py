"""Whichever I/O fails, and whenever the power goes, a write that left veda can be found and undone.

Run with `-s` to see how many points each test covered.
"""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from storage_fake.disk import Disk, dropped, kept, read_image, reordered, torn
from storage_fake.scenes import FileWrite, HttpWrite, build_tracer

SENT = ("sent", "")
EMPTY_HOME = {"home": {}}
WORKLOADS = [HttpWrite, FileWrite]
each_workload = pytest.mark.parametrize("workload", WORKLOADS)


@pytest.fixture(scope="module")
def tracer(tmp_path_factory):
    return build_tracer(tmp_path_factory.mktemp("tracer"))


@pytest.fixture
def scene_of(tmp_path, tracer):
    numbers = itertools.count()
    return lambda workload: workload(tmp_path / str(next(numbers)), tracer)


def describe(scene, event):
    return " ".join(event[:3]).replace(f"{scene.disk}/", "")


def is_mid_commit(events, number):
    """Within a run of SQLite's writes to one file. Tearing the whole run stands for its parts."""
    kind, path, *_ = events[number - 1]
    is_continued = number < len(events) and events[number][:2] == (kind, path)
    return kind == "write" and "store.sqlite" in path and is_continued


def count_io(events):
    return sum(event != SENT for event in events)


def faults_in(check, place):
    try:
        check()
    except AssertionError as error:
        return [f"{place}: {error}"]
    return []


def assert_none(tasks, work):
    """Shares the tasks between two cores, and shows the first fault of each kind."""
    with ThreadPoolExecutor(2) as pool:
        faults = list(itertools.chain.from_iterable(pool.map(work, tasks)))
    kinds = {}
    for fault in faults:
        kinds.setdefault(re.sub(r"\S*\d\S*", "", fault.partition(": ")[2]), []).append(fault)
    if faults:
        pytest.fail("\n".join(f"{len(same)} like {same[0]}" for same in kinds.values()), False)


@each_workload
def test_the_journal_accounts_for_every_byte_in_the_home(scene_of, workload):
    with scene_of(workload) as scene:
        events = scene.record(EMPTY_HOME)
        assert SENT in events
        assert Disk(scene.disk, EMPTY_HOME).after(events).image(kept) == read_image(scene.disk)


@each_workload
@pytest.mark.parametrize(
    ("unsynced", "complaint"),
    [
        ("/spans.jsonl", "no intent|verify fails"),
        ("/checkpoints/", "undo does not restore"),
        ("/store.sqlite", "undo does not restore"),
    ],
    ids=["ledger", "checkpoint", "store"],
)
def test_a_missing_sync_is_noticed(scene_of, workload, unsynced, complaint):
    with scene_of(workload) as scene:
        start = scene.used_disk()
        events = scene.record(start)
        events = events[: events.index(SENT)]
        scene.check(Disk(scene.disk, start).after(events).image(dropped), is_sent=True)
        rest = [event for event in events if event[0] != "sync" or unsynced not in event[1]]
        with pytest.raises(AssertionError, match=complaint):
            scene.check(Disk(scene.disk, start).after(rest).image(dropped), is_sent=True)


@pytest.mark.parametrize("loss", [kept, dropped, torn, reordered])
def test_a_cut_after_every_io(scene_of, loss):
    def cut_everywhere(workload):
        with scene_of(workload) as scene:
            # The first start is the same for both, so one of them covers it.
            start = EMPTY_HOME if workload is HttpWrite else scene.used_disk()
            events, disk = scene.record(start), Disk(scene.disk, start)
            assert SENT in events
            faults, previous = [], None
            for number, event in enumerate(events, 1):
                disk.apply(event)
                state = disk.image(loss, Random(number)), SENT in events[:number]
                if state != previous and (loss is dropped or not is_mid_commit(events, number)):
                    place = f"{workload.__name__}, cut after {number} ({describe(scene, event)})"
                    faults += faults_in(lambda state=state: scene.check(*state), place)
                    previous = state
            print(f"{workload.__name__}, {loss.__name__}: {count_io(events)} points")
            return faults

    assert_none(WORKLOADS, cut_everywhere)


@pytest.mark.parametrize("is_lasting", [False, True], ids=["once", "from-then-on"])
def test_every_io_fails_in_turn_and_then_the_power_goes(scene_of, is_lasting):
    def fail_everywhere(workload):
        with scene_of(workload) as scene:
            start, faults, reached = scene.used_disk(), [], 0
            points = count_io(scene.record(start))
            for number in range(1, points + 1):
                events = scene.record(start, (number, 1 << 30 if is_lasting else number))
                failed = [event for event in events if event[0] == "failed"]
                if not failed:  # the threads' timing moves the count a little
                    continue
                reached += 1
                # The worst moment is just as the write leaves, or else the last.
                is_sent = SENT in events
                if is_sent and events.index(failed[0]) < events.index(SENT):
                    events = events[: events.index(SENT)]
                elif is_lasting:  # nothing happened after the failure, so it is a cut, as above
                    continue
                state = Disk(scene.disk, start).after(events).image(dropped), is_sent, True
                place = f"{workload.__name__}, I/O {number} ({describe(scene, failed[0])})"
                faults += faults_in(lambda state=state: scene.check(*state), place)
            print(f"{workload.__name__}: {reached} of {points} points")
            assert reached > points / 2
            return faults

    assert_none(WORKLOADS, fail_everywhere)


def test_a_home_that_veda_made_survives_a_cut_at_its_first_write(scene_of):
    with scene_of(HttpWrite) as scene:
        events = scene.record({})
        image = Disk(scene.disk, {}).after(events[: events.index(SENT)]).image(dropped)
        assert "home" in image, "the folder that holds the home was never synced"
        scene.check(image, is_sent=True)
