from itertools import accumulate, product

from hypothesis import given
from hypothesis import strategies as st

from litgen.planner.partition import StageCapacity, partition


@st.composite
def problems(draw):
    count = draw(st.integers(1, 6))
    blocks, small = st.lists(st.integers(1, 9), min_size=count, max_size=count), st.integers(0, 9)
    stages = st.builds(StageCapacity, st.integers(-3, 30), blocks, small, small, st.booleans())
    return draw(blocks), draw(st.lists(stages, min_size=1, max_size=4))


def judge(work, stages, sizes):
    runs = [
        (stage, slice(end - size, end), size) for stage, size, end in zip(stages, sizes, accumulate(sizes), strict=True)
    ]
    return (
        sum(
            max(0, sum(stage.block_bytes[run]) + (stage.overhead_bytes if size else 0) - stage.free_bytes)
            for stage, run, size in runs
        ),
        sum(size for stage, _, size in runs if stage.is_last_resort),
        sum(size == 0 for stage, _, size in runs if not stage.is_last_resort),
        sorted((stage.extra_work + sum(work[run]) for stage, run, _ in runs), reverse=True),
    )


@given(problems())
def test_it_equals_brute_force(problem):
    work, stages = problem
    splits = [sizes for sizes in product(range(len(work) + 1), repeat=len(stages)) if sum(sizes) == len(work)]
    found = partition(work, stages)
    assert tuple(found) in splits
    assert judge(work, stages, found) == min(judge(work, stages, sizes) for sizes in splits)
