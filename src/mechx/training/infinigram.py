"""A client for infini-gram, which searches the training data of OLMo and other open models."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from mechx.errors import MechxError, check_count, check_number

if TYPE_CHECKING:
    import httpx

MOST_BYTES = 499  # a query may hold 500 tokens, and each byte may be one, after a leading space
OPERATORS = (" AND ", " OR ")  # the service has no way to quote them
CONTEXT_TOKENS = 200
LONGEST_WAIT_SECONDS = 60


@dataclass(frozen=True)
class InfiniGram:
    """Names a corpus on that service. Passing it to `verbatim` sends pieces of the text to `url`."""

    index: str = "v4_olmo-2-1124-13b-instruct_llama"
    url: str = "https://api.infini-gram.io/"
    timeout: float = 30.0  # seconds for one request
    retries: int = 4
    wait: float = 1.0  # seconds before the first retry; it doubles each time

    def __post_init__(self) -> None:
        check_count("retries", self.retries, least=0)
        for name, seconds in (("timeout", self.timeout), ("wait", self.wait)):
            check_number(name, seconds)
            if seconds < 0:
                raise MechxError(f"{name} must not be negative; got {seconds!r}.")

    @contextmanager
    def connect(self) -> Iterator["Connection"]:
        import httpx

        with httpx.Client(timeout=self.timeout) as client:
            yield Connection(self, client)


@dataclass
class Connection:
    service: InfiniGram
    client: "httpx.Client"

    def holds(self, span: str) -> bool:
        if len(span.encode()) > MOST_BYTES or any(operator in span for operator in OPERATORS):
            return False
        with self._understanding():
            return self._ask("count", span)["count"] > 0

    def find(self, span: str, text: str, documents: int) -> tuple[int, list[dict[str, Any]]]:
        """How often the span occurs, and some of its documents."""
        with self._understanding():
            found = self._ask("find", span)
            segments = enumerate(found["segment_by_shard"])
            places = ((shard, rank) for shard, (start, end) in segments for rank in range(start, end))
            replies = (
                self._ask("get_doc_by_rank", span, s=shard, rank=rank, max_disp_len=CONTEXT_TOKENS)
                for shard, rank in islice(places, documents)
            )
            return int(found["cnt"]), [self._document(reply) for reply in replies]

    def _document(self, reply: dict[str, Any]) -> dict[str, Any]:
        pieces = [] if reply.get("blocked") else reply["spans"]
        first = next((place for place, (_, label) in enumerate(pieces) if label is not None), len(pieces))
        texts = [text for text, _ in pieces]
        return {
            "source": f"{self.service.index}, document {reply['doc_ix']}" + ("" if pieces else " (withheld)"),
            "document": reply["doc_ix"],
            "before": "".join(texts[:first]),
            "match": "".join(texts[first : first + 1]),
            "after": "".join(texts[first + 1 :]),
            "metadata": reply.get("metadata"),
        }

    @contextmanager
    def _understanding(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise MechxError(f"{self.service.url} did not answer as infini-gram does: {error!r}.") from error

    def _ask(self, kind: str, span: str, **fields: int) -> dict[str, Any]:
        import httpx

        service = self.service
        body = {"index": service.index, "query_type": kind, "query": span, **fields}
        for attempt in range(service.retries + 1):
            time.sleep(min(service.wait * 2 ** (attempt - 1), LONGEST_WAIT_SECONDS) if attempt else 0)
            try:
                response = self.client.post(service.url, json=body)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                problem = f"{type(error).__name__}: {error}"
                continue
            try:
                reply = response.json()
            except ValueError:
                reply = None
            if response.is_success and isinstance(reply, dict) and "error" not in reply:
                return reply
            detail = reply.get("error", reply) if isinstance(reply, dict) else response.text
            problem = f"HTTP {response.status_code}: {str(detail)[:300]}"
            if response.status_code == 400:  # the request itself is wrong
                break
        raise MechxError(
            f"infini-gram at {service.url} failed on index {service.index!r} after {attempt + 1} "
            f"attempt{'s' * (attempt > 0)}. {problem}"
        )
