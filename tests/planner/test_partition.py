from itertools import accumulate, product

from hypothesis import given
from hypothesis import strategies as st

from litgen.planner.partition import StageCapacity, partition


@st.composite
def problems(draw):
    count = draw(st.integers(1, 6))
    blocks, small = st.lists(st.integers(1, 9), min_size=count, max_size=count), st.integers(0, 9)
    slots = st.builds(StageCapacity, st.integers(-3, 30), blocks, small, small, st.booleans())
    return draw(blocks), draw(st.lists(slots, min_size=1, max_size=4))


def judge(work, slots, sizes):
    runs = [
        (slot, slice(end - size, end), size) for slot, size, end in zip(slots, sizes, accumulate(sizes), strict=True)
    ]
    return (
        sum(
            max(0, sum(slot.block_bytes[run]) + (slot.overhead if size else 0) - slot.room) for slot, run, size in runs
        ),
        sum(size for slot, _, size in runs if slot.is_last_resort),
        sum(size == 0 for slot, _, size in runs if not slot.is_last_resort),
        sorted((slot.work + sum(work[run]) for slot, run, _ in runs), reverse=True),
    )


@given(problems())
def test_it_equals_brute_force(problem):
    work, slots = problem
    splits = [sizes for sizes in product(range(len(work) + 1), repeat=len(slots)) if sum(sizes) == len(work)]
    found = partition(work, slots)
    assert tuple(found) in splits
    assert judge(work, slots, found) == min(judge(work, slots, sizes) for sizes in splits)
