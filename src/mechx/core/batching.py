"""How much to run at once, and how rows of different lengths share a batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mechx.errors import MechxError, check_count

CPU_BATCH_BYTES = 600_000_000  # larger batches are no faster on a CPU
CPU_BATCH_TOKENS = 1024  # nor are longer ones, whose activations leave the processor's cache
MOST_VARIANTS = 64
PASS_TOKENS = 64  # the fixed cost of a pass, which reads every weight, is that of about this many tokens


def memory_budget(device: torch.device) -> int:
    """Bytes that one batch may take: a third of what is free on a GPU, a fixed amount on a CPU."""
    if device.type != "cuda":
        return CPU_BATCH_BYTES
    spare_in_pool = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + spare_in_pool) // 3


def token_budget(device: torch.device, bytes_per_token: int) -> int:
    """Tokens in one batch, for a job that holds `bytes_per_token` for each."""
    tokens = max(1, memory_budget(device) // bytes_per_token)
    return tokens if device.type == "cuda" else min(tokens, CPU_BATCH_TOKENS)


def variants_at_once(device: torch.device, tokens: int, bytes_per_token: int) -> int:
    """How many alternative runs over the same `tokens` fill a batch."""
    return max(1, min(MOST_VARIANTS, token_budget(device, bytes_per_token) // tokens))


def batches(
    lengths: Sequence[int], tokens: int, batch_size: int | None = None, tight: bool = False
) -> Iterator[list[int]]:
    """Row numbers in batches of similar length: `batch_size` rows each, or `tokens` with padding.

    A `tight` batch also ends where its padding would cost more than another pass.
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)
    most_padding = max(PASS_TOKENS, tokens // 16) if tight else tokens
    batch, used = list[int](), 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        before = len(batch) * lengths[row]
        full = before + lengths[row] > tokens or before - used > most_padding
        if batch and (len(batch) == batch_size if batch_size else full):
            yield batch
            batch, used = [], 0
        batch.append(row)
        used += lengths[row]
    if batch:
        yield batch


def pad(rows: Sequence[Sequence[int]], value: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, padded on the right so that no position shifts."""
    width = max(map(len, rows))
    ids = torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], dtype=torch.long)
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(device), mask.long().to(device)


def wide(x: Tensor) -> Tensor:
    """At least fp32, for sums."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_finite(values: Tensor, step: str) -> Tensor:
    if not torch.isfinite(values).all():
        raise MechxError(f"NaN or infinity in {step}. In half precision, load the model in float32.")
    return values
