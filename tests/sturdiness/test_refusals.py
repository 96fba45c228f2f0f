"""Work that cannot fit is refused before it starts, with its size and a way out."""

import re
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("needs fork and the kernel's limits", allow_module_level=True)

from sturdiness import jobs
from sturdiness.children import in_child, in_warm, little_memory_and_time

WAY_OUT = r"\. (Ask|Give|Leave|Lower|Pick|Put|Shorten|Split|Use) "


@pytest.fixture(scope="module", autouse=True)
def warm():
    in_warm(jobs.warm_up)


@pytest.mark.parametrize(
    ("name", "size"), [(n, size) for size, names in jobs.TOO_LARGE.items() for n in names]
)
def test_it_is_refused_within_a_cap_on_memory_and_time(name, size, tmp_path):
    message = in_child(little_memory_and_time, jobs.too_large, size, name, tmp_path)
    assert size in message and re.search(WAY_OUT, message), message
