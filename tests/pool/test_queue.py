"""The queue against a model of its workers, with no process and no clock."""

import heapq
import itertools
import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from slurmkit.pool.causes import RELEASED, Cause, Kind
from slurmkit.pool.driver.batch import Cancelled, Finished, Lost, OutOfMemory, Paused, Returned
from slurmkit.pool.driver.batching import BATCH_BYTES
from slurmkit.pool.driver.queue import TaskQueue
from slurmkit.pool.driver.task import Task
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.request import NO_REQUEST, Request, Size
from slurmkit.pool.room import Room
from slurmkit.pool.wire.messages import MemoryUsage

INDEX = st.integers(0, 1000)
NUMBERS = itertools.count()
LARGEST = Size(8, 1000, 2)
SIZES = st.builds(
    Size, st.integers(1, 8), st.sampled_from([None, 100, 600, 1000]), st.sampled_from([None, 0, 0.5, 1, 2])
)
REQUESTS = st.just(NO_REQUEST) | (st.none() | SIZES).map(lambda size: Request(size, retry_on=frozenset(["OSError"])))
NODES = st.builds(Size, st.integers(3, 8), st.sampled_from([500, 1000]), st.integers(0, 2))


def pick(choices, index):
    return choices[index % len(choices)]


def new_task(kind="f", length=1, **fields):
    return Task(next(NUMBERS), length, kind, None, b"", None, **fields)


def new_group(workers, node):
    group = WorkerGroup("name", "label", workers)
    group.room = Room(workers, node, Size())
    return group


def calls_of(spans):
    return [(task, index) for task, start, stop in spans for index in range(start, stop)]


class Pool(RuleBasedStateMachine):
    """A call is a pair: its task, and its index there."""

    @initialize(retries=st.integers(0, 2))
    def start(self, retries):
        self.queue, self.retries = TaskQueue(retries), retries
        self.tasks, self.endings = [], {}
        self.sent = {}  # by node and worker: the batch as it was sent, how many are reported, and how many are kept
        self.runs = Counter()  # that may have happened
        self.faults = Counter()  # times that a call was the one running when its worker was lost
        self.may_have_run = set()  # as the queue has said
        self.cancelled = set()
        self.shares = {}  # by node and worker
        self.paused = []
        self.memory_retries = 0

    def act(self, actions):
        for action in actions:
            for call in calls_of(action.spans):
                assert call not in self.endings, "a call has ended twice"
                if isinstance(action, Returned):
                    self.may_have_run.update([call] if action.may_have_run else [])
                elif isinstance(action, Paused):
                    self.paused.append(action.batch)
                    self.faults[call] += 1
                    self.may_have_run.add(call)
                elif not (isinstance(action, Finished) and calls_of(action.spans).index(call) in action.retried):
                    self.endings[call] = type(action)
                if isinstance(action, Lost):
                    assert action.attempts == self.faults[call] == self.retries + 1
                if isinstance(action, Cancelled):
                    assert call[0] in self.cancelled and (call[0].map_length or not self.runs[call])

    def held(self, place):
        tasks, reported, kept = self.sent[place]
        return tasks[reported:kept]

    def add(self, task):
        self.queue.add(task)
        self.tasks += [(task, index) for index in range(task.length)]

    @rule(
        count=st.integers(1, 40),
        kind=st.sampled_from("fg"),
        size=st.sampled_from([0, BATCH_BYTES // 3]),
        request=REQUESTS,
    )
    def submit(self, count, kind, size, request):
        for _ in range(count):
            self.add(new_task(kind, size_bytes=size, request=request))

    @rule(pages=st.lists(st.integers(1, 70), max_size=3), chunksize=st.none() | st.integers(1, 50), request=REQUESTS)
    def map(self, pages, chunksize, request):
        for length in pages:
            self.add(new_task("f", length, map_length=sum(pages), chunksize=chunksize, request=request))

    @rule(workers=st.integers(1, 3), node=NODES)
    def join(self, workers, node):
        self.queue.join(new_group(workers, node))
        self.hand_out()

    @rule()
    def hand_out(self):
        while assignment := self.queue.assign():
            node, worker, batch, self.shares[assignment[:2]] = assignment
            tasks = calls_of(batch.spans)
            assert len(tasks) == batch.length > 0 and (node, worker) not in self.sent and node.takes_tasks
            assert not any(call in self.endings or call[0] in self.cancelled for call in tasks)
            assert not set(tasks) & {task for place in self.sent for task in self.held(place)}
            assert sum(span.task.size_bytes for span in batch.spans[1:]) <= BATCH_BYTES
            self.sent[node, worker] = tasks, 0, len(tasks)
            (size,), share = {task.request.size for task, _ in tasks}, assignment.share
            assert (
                share[:2] == size[:2] and len(share.gpu_indexes or ()) == math.ceil(size.gpus or 0)
                if size
                else not share
            )
        self.an_idle_node_has_no_task_that_fits()

    def an_idle_node_has_no_task_that_fits(self):
        idle = [node.room.node for node in self.queue.groups if node.takes_tasks and node.free and not node.running]
        for need in self.queue.demand() if idle and not self.sent else ():
            assert not any(node.holds(need.size or Size()) and node.memory_bytes > need.too_few_bytes for node in idle)

    @invariant()
    def no_node_is_overcommitted(self):
        for node in self.queue.groups:
            has, places = node.room.node, [place for place in self.sent if place[0] is node]
            sizes = [self.sent[place][0][0][0].request.size or Size() for place in places]
            assert sum(size.cpus for size in sizes) <= has.cpus
            assert sum(size.memory_bytes or 0 for size in sizes) <= has.memory_bytes
            loads = Counter()
            for place, size in zip(places, sizes):
                loads.update(dict.fromkeys(self.shares[place].gpu_indexes, min(size.gpus, 1)) if size.gpus else {})
            assert all(index < has.gpus and load <= 1 for index, load in loads.items())

    @precondition(lambda self: self.sent)
    @rule(which=INDEX, held=st.integers(1, 1000))
    def memory_is_measured(self, which, held):
        node, worker = pick(list(self.sent), which)
        self.queue.on_usage(node, MemoryUsage(node.room.node.memory_bytes - 50, {worker: held}))
        self.queue.on_peak(node, worker, held)

    @precondition(lambda self: self.sent)
    @rule(which=INDEX, seen=st.integers(1, 1000))
    def task_runs_out_of_memory(self, which, seen):
        place = pick(list(self.sent), which)
        if held := self.held(place):
            (_, reported, _), before = self.sent.pop(place), self.queue.retries_made
            had_company = any(node is place[0] for node, _ in self.sent)
            self.runs[held[0]] += 1
            self.act(self.queue.on_out_of_memory(*place, reported, seen))
            self.memory_retries += self.queue.retries_made - before
            has_failed = self.endings.get(held[0]) is OutOfMemory
            assert (not has_failed or not had_company) if self.retries else has_failed

    @precondition(lambda self: self.paused)
    @rule()
    def pause_ends(self):
        self.act(self.queue.resume(self.paused.pop()))

    @precondition(lambda self: self.sent)
    @rule(
        which=INDEX,
        length=INDEX,
        hands_back=st.booleans(),
        final=st.booleans(),
        size=st.integers(1, 100),
        raised=st.sampled_from([(), ("OSError",), ("KeyError",)]),
    )
    def results(self, which, length, hands_back, final, size, raised=()):
        place = pick(list(self.sent), which)
        tasks, reported, kept = self.sent[place]
        length %= kept - reported + 1
        if hands_back:
            kept = min(reported + length + 1, kept)
        if final:
            length = kept - reported
        ended = tasks[reported : reported + length]
        self.runs.update(ended)
        self.queue.on_timed(place[0].running[place[1]], size)
        may_retry = ended and "OSError" in raised and ended[0][0].request.retry_on
        retried = ended[:1] if may_retry and self.faults[ended[0]] < self.retries else []
        self.act(self.queue.on_results(*place, length, kept, final, {0: raised} if ended and raised else {}))
        assert [task for task in ended if self.endings.get(task) is not Finished] == retried
        self.sent[place] = tasks, reported + length, kept
        if final:
            del self.sent[place]
        self.hand_out()

    @precondition(lambda self: self.sent)
    @rule(which=INDEX, position=st.none() | INDEX)
    def worker_dies(self, which, position):
        place = pick(list(self.sent), which)
        held, (_, reported, _) = self.held(place), self.sent.pop(place)
        if position is None or not held:
            self.runs.update(held)
            self.faults.update(held if len(held) == 1 else [])
            self.act(self.queue.on_death(*place, -1, RELEASED))
        else:
            position %= len(held)
            self.runs.update(held[: position + 1])
            self.faults[held[position]] += 1
            self.act(self.queue.on_death(*place, reported + position, RELEASED))

    @precondition(lambda self: self.sent)
    @rule(which=INDEX)
    def task_times_out(self, which):
        place = pick(list(self.sent), which)
        held, (_, reported, _) = self.held(place), self.sent.pop(place)
        self.runs.update(held[:1])
        self.act(self.queue.on_timeout(*place, reported))
        assert [task for task in held if self.endings.get(task) is Finished] == held[:1]

    @precondition(lambda self: self.queue.groups)
    @rule(which=INDEX)
    def node_is_lost(self, which):
        node = pick(self.queue.groups, which)
        for place in [place for place in self.sent if place[0] is node]:
            held = self.held(place)
            self.runs.update(held)
            self.faults.update(held if len(held) == 1 else [])
            del self.sent[place]
        self.act(self.queue.leave(node, RELEASED))

    @precondition(lambda self: self.sent)
    @rule(which=INDEX, part=INDEX, cannot_start=st.booleans())
    def batch_does_not_get_there(self, which, part, cannot_start):
        place = pick(list(self.sent), which)
        tasks, reported, kept = self.sent[place]
        if reported or kept < len(tasks):
            return
        del self.sent[place]
        if cannot_start:
            self.act(self.queue.on_failed_start(*place))
        else:
            unsendable = pick(tasks, part)[0]
            self.act(self.queue.on_unsendable(*place, [unsendable]))
            if tasks := [call for call in tasks if call[0] is not unsendable]:
                self.sent[place] = tasks, 0, len(tasks)

    @precondition(lambda self: self.queue.groups)
    @rule(which=INDEX, takes_tasks=st.booleans())
    def node_falls_silent_or_recovers(self, which, takes_tasks):
        node = pick(self.queue.groups, which)
        node.takes_tasks = takes_tasks
        self.queue.wake(node)

    @precondition(lambda self: self.tasks)
    @rule(which=INDEX)
    def cancel(self, which):
        task, _ = call = pick(self.tasks, which)
        is_claimed = call in self.may_have_run | self.endings.keys() or any(call in self.held(p) for p in self.sent)
        if task.map_length or not is_claimed:
            self.cancelled.add(task)
            self.act(self.queue.cancel(task))
            assert task.map_length or self.endings[call] is Cancelled

    @invariant()
    def every_task_is_in_one_place(self):
        running = sum(len(self.held(place)) for place in self.sent)
        assert (
            self.queue.unfinished
            == len(self.tasks) - len(self.endings)
            == self.queue.waiting + running + len(self.paused)
        )

    @invariant()
    def no_task_is_charged_for_anothers_fault(self):
        lost = sum(ending is Lost for ending in self.endings.values())
        assert self.queue.retries_made - self.memory_retries + lost == sum(self.faults.values())
        assert all(self.endings.get(task) is Lost for task, count in self.faults.items() if count > self.retries)

    @invariant()
    def without_retries_a_call_runs_at_most_once(self):
        assert self.retries or all(count == 1 for (task, _), count in self.runs.items() if not task.map_length)

    def teardown(self):
        """One healthy worker, on a node that is large enough, ends every task."""
        if hasattr(self, "queue"):
            while self.paused:
                self.pause_ends()
            self.join(1, LARGEST._replace(memory_bytes=2000))
            while self.sent:
                self.results(0, 0, hands_back=False, final=True, size=50)
            assert self.endings.keys() == set(self.tasks) and not self.queue.waiting and not self.queue.tasks


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=60)


def indexes_of(spans):
    return [task.first + index for task, index in calls_of(spans)]


def run_with_a_poison(queue, poison, workers, duration):
    """One node at a time, which is lost whenever the poison has run for its duration. Returns the lost calls."""
    lost, losses, node, due = [], 0, None, {}
    for now in range(1_000_000):
        if not queue.unfinished:
            return lost, losses
        if not node:
            queue.join(node := WorkerGroup("name", "label", workers))
        while assignment := queue.assign():
            due[assignment.worker] = now + duration(indexes_of(assignment.batch.spans)[0])
        ending = [(worker, batch) for worker, batch in node.running.items() if due[worker] <= now]
        if any(poison in indexes_of(batch.spans) for _, batch in ending):
            actions = queue.leave(node, RELEASED)
            lost += [index for action in actions if isinstance(action, Lost) for index in indexes_of(action.spans)]
            losses, node = losses + 1, None
            continue
        for worker, batch in ending:
            queue.on_timed(batch, 5000)
            queue.on_results(node, worker, batch.length, batch.length, final=True)
    raise AssertionError("it never ended")


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("retries", [1, 2])
def test_an_item_that_takes_its_node_down_fails_alone_and_is_found_soon(workers, retries):
    queue = TaskQueue(retries)
    for first in range(0, 100_000, 1000):
        queue.add(new_task(length=1000, first=first, map_length=100_000))
    lost, losses = run_with_a_poison(queue, 54_321, workers, lambda task: 1)
    assert lost == [54_321] and losses <= retries + 4


@pytest.mark.parametrize("retries", [1, 2, 3])
def test_long_tasks_beside_one_that_takes_their_node_down_do_not_fail(retries):
    queue = TaskQueue(retries)
    for index in range(4):
        queue.add(new_task("long", first=index))
    assert run_with_a_poison(queue, 2, 4, lambda task: 1 if task == 2 else 10) == ([2], retries + 1)


@pytest.mark.parametrize(("kind", "action"), [(Kind.TOO_LONG, Lost), (Kind.TIME_LIMIT, Returned)])
def test_a_task_that_is_longer_than_its_job_is_not_retried(kind, action):
    queue = TaskQueue(retries=2)
    queue.join(node := WorkerGroup("name", "label", 1))
    queue.add(new_task())
    queue.assign()
    assert [type(each) for each in queue.leave(node, Cause(kind, ""))] == [action]


def test_calls_that_are_not_known_to_be_short_travel_alone():
    queue = TaskQueue(retries=2)
    queue.join(node := WorkerGroup("name", "label", 1))
    for index, kind in enumerate(["short"] * 11 + ["long", "long"] + ["short", "quick"] * 100):
        queue.add(new_task(kind, first=index))
    sizes = []
    while len(sizes) < 8:
        batch = queue.assign().batch
        sizes.append(batch.length)
        queue.on_timed(batch, 1 if batch.spans[0].task.kind == "long" else 20)
        queue.on_results(node, 0, batch.length, batch.length, final=True)
    assert sizes == [1, 10, 1, 1, 1, 1, 20, 20]


def start_times(sizes, nodes, seconds):
    """Run tasks of so many CPUs on nodes of 8, and return when each began."""
    queue, running, began = TaskQueue(retries=2), [], {}
    for _ in range(nodes):
        queue.join(new_group(8, LARGEST))
    for index, cpus in enumerate(sizes):
        queue.add(new_task(first=index, request=Request(Size(cpus))))
    now = 0
    while queue.unfinished:
        while assignment := queue.assign():
            began[index := indexes_of(assignment.batch.spans)[0]] = now
            heapq.heappush(running, (now + seconds(index), index, assignment))
        now, _, (group, worker, *_) = heapq.heappop(running)
        queue.on_results(group, worker, 1, 1, final=True)
    return began


@pytest.mark.parametrize("nodes", [1, 4])
def test_a_large_task_does_not_starve_behind_small_ones(nodes):
    began = start_times([1] * 40 + [8] + [1] * 4000, nodes, lambda index: 1 + index % 7 / 7)
    assert began[40] <= began[39] + 6


def test_a_large_task_does_not_wait_for_the_node_of_one_that_is_very_long():
    began = start_times([1] * 40 + [8] + [1] * 4000, 2, lambda index: 1 + index % 7 / 7 if index else 1000)
    assert began[40] < 20


def test_small_tasks_pass_a_large_one_that_does_not_fit_yet():
    assert start_times([4, 8, 1, 1], 1, lambda _: 1) == {0: 0, 2: 0, 3: 0, 1: 1}
