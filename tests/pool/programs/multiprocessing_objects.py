"""multiprocessing's shared objects work in a local pool, and are refused by name on other nodes."""

import multiprocessing
import os
import time
from multiprocessing import shared_memory

from checking import WHERE, pool_in_a_folder, refused, results, same

import slurmkit


def keep(*objects):
    global queue, lock, value, array, event
    queue, lock, value, array, event = objects


def add(item):
    assert event.wait(60)
    with value.get_lock():
        value.value += 1
    with lock:
        before = array[0]
        time.sleep(0.001)
        array[0] = before + 1
    queue.put(item)


def read(name):
    opened = shared_memory.SharedMemory(name)
    try:
        return opened.buf[0]
    finally:
        opened.close()


def main():
    global queue, lock, value, array, event
    memory = shared_memory.SharedMemory(create=True, size=10)
    memory.buf[0] = 7
    with multiprocessing.Manager() as manager, pool_in_a_folder(max_tasks_per_child=1) as pool:
        same([pool.submit(read, memory.name).result() for _ in range(3)], [7] * 3)  # the lab's nodes share /dev/shm
        managed = manager.Queue()
        if WHERE == "local":
            results([pool.submit(managed.put, 1), pool.submit(lambda given: given.append(2), manager.list())])
            same((managed.get(), pool.submit(lambda given: given.buf[0], memory).result()), (1, 7))
            ours, theirs = multiprocessing.Pipe()
            pool.submit(lambda end: end.send(3), theirs).result()
            same(ours.recv(), 3)
            refused(pool.submit(id, multiprocessing.Queue()).result, "Queue", "initargs")
        else:
            for shared in (managed, memory, multiprocessing.Queue()):
                refused(pool.submit(id, shared).result, "only on one machine", "where='local'")
    time.sleep(0.5)  # in which a worker's own resource tracker would delete it
    assert os.path.exists(f"/dev/shm/{memory.name}")
    memory.close()
    memory.unlink()

    for context in map(multiprocessing.get_context, ("fork", "spawn")):
        queue, lock, value, array, event = objects = (
            context.Queue(),
            context.Lock(),
            context.Value("i", 0),
            context.RawArray("d", 1),
            context.Event(),
        )
        if WHERE != "local":
            refused(lambda: slurmkit.Executor(where=WHERE, initializer=keep, initargs=objects), "only on one machine")
            continue
        with pool_in_a_folder(initializer=keep, initargs=objects, max_tasks_per_child=15) as pool:
            added = pool.map(add, range(50))
            event.set()
            list(added)
            same((sorted(queue.get(timeout=60) for _ in range(50)), value.value, array[0]), (list(range(50)), 50, 50))
    print("passed")


if __name__ == "__main__":
    main()
