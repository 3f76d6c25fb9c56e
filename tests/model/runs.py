"""A hypothesis strategy for the runs of jobs, many of them near the edges of the rule."""

from hypothesis import strategies as st

from slurmkit.model.advice import Measurement

seldom = st.sampled_from([False] * 7 + [True])


@st.composite
def runs(draw):
    def or_unknown(value):
        return None if draw(seldom) else value

    elapsed = draw(st.integers(0, 90) | st.integers(30, 10_000) | st.integers(30, 10**7))
    memory = draw(st.integers(1, 4000) | st.integers(1, 1 << 24)) << 20
    peak = memory * draw(st.integers(0, 110) | st.integers(0, 110) | st.integers(0, 300)) // 100
    tasks, each = draw(st.sampled_from([1, 1, 1, 2, 5, 128])), draw(st.sampled_from([1, 2, 3, 4, 8, 8, 64]))
    average = draw(st.integers(0, 1000 * tasks * each) | st.integers(0, 1500 * tasks) | st.integers(0, 40))
    return Measurement(
        elapsed_seconds=elapsed,
        limit_seconds=or_unknown(60 * (elapsed * draw(st.integers(90, 900)) // 6000 + 1)),
        memory_bytes=or_unknown(memory),
        peak_bytes=or_unknown(peak),
        most_bytes=or_unknown(peak + draw(st.just(0) | st.integers(0, memory))),
        tasks=or_unknown(tasks),
        cpus_per_task=or_unknown(each),
        cpu_milliseconds=or_unknown(average * elapsed),
        busiest_millicpus=draw(st.none() | st.just(average) | st.integers(average, average + 1000 * tasks * each)),
        out_of_memory=draw(seldom),
        out_of_time=draw(seldom),
        cut_short=draw(seldom),
        restarted=draw(seldom),
        memory_is_per_cpu=draw(st.booleans()),
        memory_is_divided=draw(st.sampled_from([False, False, True])),
        mib_per_cpu=draw(st.none() | st.just(max((memory >> 20) // (tasks * each), 1))),
        cpus=or_unknown(1 if draw(seldom) else tasks * each),
        peak_has_cache=draw(seldom),
        used_gpus=draw(seldom),
        signal_seconds=draw(st.sampled_from([0, 0, None, 60]) | st.integers(0, 65535)),
    )
