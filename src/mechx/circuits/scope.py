"""The graph that a search runs on."""

from typing import TYPE_CHECKING, Literal

from mechx.circuits.graph import Granularity, Graph
from mechx.core.sites import Site, parts_of
from mechx.errors import MechxError, check_choice

if TYPE_CHECKING:
    from mechx.core.model import Model
    from mechx.tasks.study import Study

SearchGranularity = Literal["layer", "head", "qkv", "neuron"]


def graph_of(model: "Model", granularity: Granularity = "qkv") -> Graph:
    from mechx.core.model import check_model  # loading a saved circuit does not need torch

    check_model(model)
    network = model.network()
    network.require_additive("edges")
    return Graph(len(network.blocks), network.heads, network.parallel, granularity)


def search_graph(study: "Study", granularity: SearchGranularity) -> tuple[Graph, range]:
    """The graph of edges, and the layers whose MLPs may be split into neurons."""
    check_choice("granularity", granularity, ("layer", "head", "qkv", "neuron"))
    if granularity != "neuron":
        return graph_of(study.model, granularity), range(0)
    graph = graph_of(study.model)
    for layer in range(graph.layers):
        parts_of(Site("neuron", layer), study.network)
    return graph, range(graph.layers)


def check_fits(model: "Model", graph: Graph, source: str) -> None:
    if (own := graph_of(model, graph.granularity)) != graph:
        raise MechxError(
            f"That was found on {source or 'another model'}, with {graph}, but {model.name} has {own}."
        )
