from hypothesis import given, settings
from hypothesis import strategies as st

from mechx.core.batching import PASS_TOKENS, batches


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=200), st.integers(1, 1024), st.booleans())
def test_every_row_runs_once_within_the_budget(lengths, tokens, tight):
    found = list(batches(lengths, tokens, tight=tight))
    assert sorted(row for batch in found for row in batch) == list(range(len(lengths)))
    for own in ([lengths[row] for row in batch] for batch in found):
        assert len(own) == 1 or len(own) * max(own) <= tokens
        assert not tight or len(own) * max(own) - sum(own) <= PASS_TOKENS


def test_only_a_tight_batch_ends_for_its_padding():
    lengths = [10] * 8 + [30] * 4
    assert [list(map(len, batches(lengths, 1024, tight=tight))) for tight in (False, True)] == [[12], [8, 4]]
