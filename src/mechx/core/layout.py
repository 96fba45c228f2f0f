"""A batch as one flat list of tokens, so that no work is spent on padding or on tokens that cannot change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The first tokens of a layout arranged by row again, for attention."""

    token: Tensor  # [row, slot]; spare slots repeat token 0
    column: Tensor  # [row, slot], each one's position in its text; 0 in spare slots
    slot: Tensor  # [token], into the flattened grid


class Layout:
    """Tokens are ordered so that every useful subset is a leading slice.

    First come the `reads`, where the output is read. Then the rest of the `moving` ones, which an
    intervention can change. Last is each row's fixed prefix, up to its entry in `starts`.
    """

    def __init__(
        self,
        rows: Sequence[Sequence[int]],
        device: torch.device,
        reads: Sequence[tuple[int, int]] = (),
        starts: Sequence[int] | None = None,
    ) -> None:
        lengths = np.array([len(row) for row in rows])
        columns = np.arange(lengths.max())
        present = columns < lengths[:, None]
        fixed = present & (columns < np.array(starts or [0] * len(rows))[:, None])
        read = np.array(reads, dtype=np.int64).reshape(-1, 2)
        other = present & ~fixed
        other[read[:, 0], read[:, 1]] = False
        self._places = np.concatenate([read, np.argwhere(other), np.argwhere(fixed)])
        self.reads, self.total = len(read), len(self._places)
        self.moving = self.total - int(fixed.sum())
        self.shape, self.device = present.shape, device
        self.row, self.column = torch.from_numpy(self._places.T.copy()).to(device)
        self._grids: dict[int, Grid] = {}

    def grid(self, tokens: int) -> Grid:
        """For all the tokens, a slot is the position in the text."""
        if tokens not in self._grids:
            row, column = self._places[:tokens].T
            taken = np.zeros(self.shape, bool)
            taken[row, column] = True
            rank = (taken.cumsum(axis=1) - 1)[row, column]
            token, columns = np.zeros((2, self.shape[0], rank.max() + 1), np.int64)
            token[row, rank], columns[row, rank] = np.arange(tokens), column
            parts = (token, columns, row * token.shape[1] + rank)
            self._grids[tokens] = Grid(*(torch.from_numpy(part).to(self.device) for part in parts))
        return self._grids[tokens]

    def pack(self, padded: Tensor) -> Tensor:
        """[row, position, …] as [token, …]."""
        return padded[self.row, self.column]

    def unpack(self, packed: Tensor) -> Tensor:
        """[token, …] as [row, position, …], with zeros for padding."""
        padded = packed.new_zeros(*self.shape, *packed.shape[1:])
        return padded.index_put((self.row, self.column), packed)
