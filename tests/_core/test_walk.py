import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from bitpress._core.walk import plan_walk

DIMS = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, 2, 3, 4, 8, 12, 16, 64])), max_size=4)


@settings(max_examples=500)
@given(DIMS, st.sampled_from([1, 2, 4]))
def test_a_walk_visits_what_the_strides_say(dims, width):
    walk = plan_walk([size for size, _ in dims], [stride for _, stride in dims], width)
    places = itertools.product(
        *([i * stride * width for i in range(size)] for size, stride in dims), range(width)
    )
    expected = list(map(sum, places))
    stride, *outer = walk.steps
    jumps = list(zip(outer[::2], outer[1::2], strict=True))
    assert [
        i * stride + sum(i // span * jump for span, jump in jumps) for i in range(len(expected))
    ] == expected
    assert walk.extent == max(expected) + 1
    assert walk.overlaps or len(set(expected)) == len(expected)
    width = walk.vector
    assert all(at == expected[i - i % width] // width * width + i % width for i, at in enumerate(expected))


def test_contiguous_dimensions_merge():
    assert plan_walk((5, 1, 7, 3), (21, 999, 3, 1)) == ((1,), 105, 8, False)
