"""The queue against a model of its workers, with no process and no clock."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from slurmkit.pool.queue import Cancelled, Finished, Lost, Node, Returned, TaskQueue

INDEX = st.integers(0, 1000)


def pick(choices, index):
    return choices[index % len(choices)]


class Pool(RuleBasedStateMachine):
    """A task is a pair: its map's number or None, and its index or its own number."""

    @initialize(retries=st.integers(0, 2))
    def start(self, retries):
        self.queue, self.retries = TaskQueue(retries), retries
        self.numbers, self.maps = 0, []
        self.tasks, self.endings = [], {}
        self.sent = {}  # by node and worker: the batch as it was sent, how many are reported, and how many are kept
        self.runs = Counter()  # that may have happened
        self.faults = Counter()  # times that a task was the one running when its worker was lost
        self.may_have_run = set()  # as the queue has said
        self.cancelled_maps = set()

    def act(self, actions):
        for action in actions:
            for task in [(action.map_id, index) for index in action.tasks]:
                assert task not in self.endings, "a task has ended twice"
                if isinstance(action, Returned):
                    self.may_have_run.update([task] if action.may_have_run else [])
                else:
                    self.endings[task] = type(action)
                if isinstance(action, Lost):
                    assert action.attempts == self.faults[task] == self.retries + 1
                if isinstance(action, Cancelled):
                    assert task[0] in self.cancelled_maps or not self.runs[task]

    def held(self, place):
        tasks, reported, kept = self.sent[place]
        return tasks[reported:kept]

    @rule(count=st.integers(1, 40), kind=st.sampled_from("fg"))
    def submit(self, count, kind):
        for self.numbers in range(self.numbers + 1, self.numbers + 1 + count):  # noqa: B020
            self.queue.add_call(self.numbers, kind)
            self.tasks.append((None, self.numbers))

    @rule(total=st.integers(0, 200), chunksize=st.none() | st.integers(1, 50))
    def map(self, total, chunksize):
        self.numbers += 1
        self.queue.add_map(self.numbers, total, chunksize)
        self.maps.append(self.numbers)
        self.tasks += [(self.numbers, index) for index in range(total)]

    @rule(workers=st.integers(1, 3))
    def join(self, workers):
        self.queue.join(Node("name", "label", workers))
        self.hand_out()

    @rule()
    def hand_out(self):
        while assignment := self.queue.assign():
            node, worker, batch = assignment
            tasks = [(batch.map_id, index) for index in batch.tasks]
            assert tasks and (node, worker) not in self.sent and node.takes_tasks
            assert not any(task in self.endings for task in tasks) and batch.map_id not in self.cancelled_maps
            assert not set(tasks) & {task for place in self.sent for task in self.held(place)}
            self.sent[node, worker] = tasks, 0, len(tasks)

    @precondition(lambda self: self.sent)
    @rule(which=INDEX, length=INDEX, hands_back=st.booleans(), final=st.booleans(), size=st.integers(1, 100))
    def results(self, which, length, hands_back, final, size):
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
        self.act(self.queue.on_results(*place, length, kept, final))
        assert all(self.endings[task] is Finished for task in ended)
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
            self.act(self.queue.on_death(*place, -1, "cause"))
        else:
            position %= len(held)
            self.runs.update(held[: position + 1])
            self.faults[held[position]] += 1
            self.act(self.queue.on_death(*place, reported + position, "cause"))

    @precondition(lambda self: self.sent)
    @rule(which=INDEX)
    def task_times_out(self, which):
        place = pick(list(self.sent), which)
        held, (_, reported, _) = self.held(place), self.sent.pop(place)
        self.runs.update(held[:1])
        self.act(self.queue.on_timeout(*place, reported))
        assert [task for task in held if self.endings.get(task) is Finished] == held[:1]

    @precondition(lambda self: self.queue.nodes)
    @rule(which=INDEX)
    def node_is_lost(self, which):
        node = pick(self.queue.nodes, which)
        for place in [place for place in self.sent if place[0] is node]:
            held = self.held(place)
            self.runs.update(held)
            self.faults.update(held if len(held) == 1 else [])
            del self.sent[place]
        self.act(self.queue.leave(node, "cause"))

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
        elif tasks[0][0] is not None:
            self.act(self.queue.on_unsendable(*place))
        else:
            unpicklable = tasks.pop(part % len(tasks))
            tasks = tasks[: part // 7 + 1]
            self.act(self.queue.on_trimmed(*place, [unpicklable[1]], len(tasks)))
            if tasks:
                self.sent[place] = tasks, 0, len(tasks)

    @precondition(lambda self: self.queue.nodes)
    @rule(which=INDEX, takes_tasks=st.booleans())
    def node_falls_silent_or_recovers(self, which, takes_tasks):
        node = pick(self.queue.nodes, which)
        node.takes_tasks = takes_tasks
        self.queue.wake(node)

    @precondition(lambda self: self.tasks)
    @rule(which=INDEX)
    def cancel(self, which):
        map_id, number = task = pick(self.tasks, which)
        if map_id is not None:
            self.cancelled_maps.add(map_id)
            self.act(self.queue.cancel_map(map_id))
        elif task not in self.may_have_run | self.endings.keys() and not any(task in self.held(p) for p in self.sent):
            self.act(self.queue.cancel_call(number))
            assert self.endings[task] is Cancelled

    @invariant()
    def every_task_is_in_one_place(self):
        running = sum(len(self.held(place)) for place in self.sent)
        assert self.queue.unfinished == len(self.tasks) - len(self.endings) == self.queue.waiting + running

    @invariant()
    def no_task_is_charged_for_anothers_fault(self):
        lost = sum(ending is Lost for ending in self.endings.values())
        assert self.queue.retries_made + lost == sum(self.faults.values())
        assert all(self.endings.get(task) is Lost for task, count in self.faults.items() if count > self.retries)

    @invariant()
    def without_retries_a_call_runs_at_most_once(self):
        assert self.retries or all(count == 1 for (map_id, _), count in self.runs.items() if map_id is None)

    def teardown(self):
        """One healthy worker is enough to end every task."""
        if hasattr(self, "queue"):
            self.join(1)
            while self.sent:
                self.results(0, 0, hands_back=False, final=True, size=50)
            assert self.endings.keys() == set(self.tasks) and not self.queue.waiting


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=60)


def run_with_a_poison(queue, poison, workers, duration):
    """One node at a time, which is lost whenever the poison has run for its duration. Returns the lost tasks."""
    lost, losses, node, due = [], 0, None, {}
    for now in range(1_000_000):
        if not queue.unfinished:
            return lost, losses
        if not node:
            queue.join(node := Node("name", "label", workers))
        while assignment := queue.assign():
            due[assignment.worker] = now + duration(assignment.batch.tasks[0])
        ending = [(worker, batch) for worker, batch in node.running.items() if due[worker] <= now]
        if any(poison in batch.tasks for _, batch in ending):
            lost += [task for action in queue.leave(node, "") if isinstance(action, Lost) for task in action.tasks]
            losses, node = losses + 1, None
            continue
        for worker, batch in ending:
            queue.on_timed(batch, 5000)
            queue.on_results(node, worker, len(batch.tasks), len(batch.tasks), final=True)
    raise AssertionError("it never ended")


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("retries", [1, 2])
def test_an_item_that_takes_its_node_down_fails_alone_and_is_found_soon(workers, retries):
    queue = TaskQueue(retries)
    queue.add_map(0, 100_000, None)
    lost, losses = run_with_a_poison(queue, 54_321, workers, lambda task: 1)
    assert lost == [54_321] and losses <= retries + 4


@pytest.mark.parametrize("retries", [1, 2, 3])
def test_long_tasks_beside_one_that_takes_their_node_down_do_not_fail(retries):
    queue = TaskQueue(retries)
    for call in range(4):
        queue.add_call(call, "long")
    assert run_with_a_poison(queue, 2, 4, lambda task: 1 if task == 2 else 10) == ([2], retries + 1)


def test_calls_that_are_not_known_to_be_short_travel_alone():
    queue = TaskQueue(retries=2)
    queue.join(node := Node("name", "label", 1))
    for call, kind in enumerate(["short"] * 11 + ["long", "long"] + ["short", "quick"] * 100):
        queue.add_call(call, kind)
    sizes = []
    while len(sizes) < 8:
        batch = queue.assign().batch
        sizes.append(len(batch.tasks))
        queue.on_timed(batch, 1 if batch.tasks[0] in (11, 12) else 20)
        queue.on_results(node, 0, len(batch.tasks), len(batch.tasks), final=True)
    assert sizes == [1, 10, 1, 1, 1, 1, 20, 20]
