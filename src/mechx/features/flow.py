"""Maximum flow through the layered graph of attention weights."""

import numpy as np

SCALE = 2**30  # the solver takes 32-bit whole numbers, and no capacity exceeds 1


def max_flows(source: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """The maximum flow to each input position, each solved alone.

    `source[i]` is the capacity from the source to position i above the top layer. `layers[l, i, j]` is the
    capacity from position i above layer l to position j below it, and layer 0 is the lowest.
    """
    last = int(np.flatnonzero(source).max()) + 1
    causal = not np.triu(layers, 1).any()
    flows = np.zeros(len(source))
    for sink in range(last if causal else len(source)):
        usable = slice(sink, last) if causal else slice(0, None)  # flow never moves to a later position
        flows[sink] = _solve(source[usable], layers[:, usable, usable], sink - usable.start)
    return flows


def _solve(source: np.ndarray, layers: np.ndarray, sink: int) -> float:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    if not len(layers):
        return float(source[sink])
    size, inner = len(source), layers[:0:-1]
    end = 1 + size * len(layers)  # the source is node 0; then come the layers, from the top
    below = 1 + size * np.arange(1, len(layers))[:, None, None] + np.arange(size)
    heads = np.concatenate([1 + np.arange(size), np.broadcast_to(below, inner.shape).ravel(), [end] * size])
    capacities = np.rint(SCALE * np.concatenate([source, inner.ravel(), layers[0, :, sink]], dtype=float))
    starts = np.cumsum([0, *[size] * (1 + size * len(inner)), *[1] * size, 0])
    graph = csr_array(
        (capacities.astype(np.int32), heads.astype(np.int32), starts.astype(np.int32)), (end + 1,) * 2
    )
    graph.eliminate_zeros()
    return maximum_flow(graph, 0, end).flow_value / SCALE
