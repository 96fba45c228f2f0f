import base64
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

from mechx import Circuit, MechxError, Scores
from mechx.circuits.graph import Graph
from mechx.views import plots

MARKUP = 'a <!-- b --> <b>c</b> & "d" $x^$ \\N \\'
SVG = "{http://www.w3.org/2000/svg}"
EVIDENCE = {
    "pairs": 32,
    "ablation": "corrupt",
    "metrics": {"kl": {"circuit": 1.0, "full": 0.0, "empty": 4.0}},
}


def reference_circuit(**fields):
    edges = json.loads((Path(__file__).parents[1] / "reference/ioi32_acdc.json").read_text())["edges"]
    return Circuit(edges, Graph(12, 12), "acdc", **fields)


def texts(svg):
    return {
        element.text.replace("\xa0", " "): element
        for element in ElementTree.fromstring(svg).iter(f"{SVG}text")
    }


def test_drawing_has_layers_in_order_a_legend_and_a_caption(tmp_path):
    circuit = reference_circuit(model=MARKUP, evidence=EVIDENCE)
    circuit.save(tmp_path / "c.svg")
    shown = texts((tmp_path / "c.svg").read_text())
    heights = [-float(shown[node].get("y")) for node in circuit.nodes]
    assert heights == sorted(heights) and len(set(heights)) > 10
    assert f"acdc on {MARKUP}: 34 of 32,491 edges." in shown
    assert {"query", "key", "value"} <= {text.strip() for text in shown}
    assert any("KL 1.000 (full 0.000, no edges 4.000), 75%" in text for text in shown)


def test_dot_has_each_edge_with_its_input_and_effect(tmp_path):
    circuit = reference_circuit()
    circuit.save(tmp_path / "c.dot")
    graph = pygraphviz.AGraph(str(tmp_path / "c.dot"))
    edges = [edge.attr for edge in graph.edges(keys=False) if edge.attr["style"] != "invis"]
    drawn = {edge["tooltip"].split()[0]: edge for edge in edges}
    assert drawn.keys() == circuit.edges.keys()
    widths = [float(drawn[name]["penwidth"]) for name in sorted(drawn, key=circuit.edges.get)]
    assert widths == sorted(widths) and widths[-1] > 3 * widths[0]
    assert len({(name[-2:], edge["color"][:7]) for name, edge in drawn.items() if name[-2] == "."}) == 3


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_drawing_needs_no_system_graphviz(tmp_path, monkeypatch, capfd, suffix, start):
    monkeypatch.setenv("PATH", "")
    reference_circuit().save(tmp_path / f"c.{suffix}")
    assert (tmp_path / f"c.{suffix}").read_bytes().startswith(start) and not capfd.readouterr().err


@pytest.mark.parametrize(("granularity", "count"), [("qkv", 0), ("qkv", 1000), ("head", 20), ("layer", 20)])
def test_circuits_of_any_size_and_granularity_are_drawn(tmp_path, granularity, count):
    graph, random = Graph(12, 12, granularity=granularity), np.random.default_rng(0)
    edges = {str(edge): random.normal() for edge in random.choice(graph.edges, count, replace=False)}
    Circuit(edges, graph).save(tmp_path / "c.svg")
    assert (tmp_path / "c.svg").read_text().count('class="edge"') == count


def test_a_circuit_too_large_to_draw_is_refused(tmp_path):
    graph = Graph(16, 12)
    with pytest.raises(MechxError, match="at most 50,000 can be drawn"):
        Circuit(dict.fromkeys(graph.edges, 1.0), graph).save(tmp_path / "c.svg")


@pytest.mark.parametrize("view", ["bar", "heatmap", "curve"])
def test_labels_stay_text_in_plots(tmp_path, view):
    axes = [] if view == "bar" else [["<i>$a$", "_b"]]
    scores = Scores(
        np.ones((2, 2) if axes else 2), [MARKUP, "new\nline"], "test", MARKUP, axes=axes, view=view
    )
    scores.save(tmp_path / "s.html")
    page = (tmp_path / "s.html").read_text()
    shown = texts(base64.b64decode(re.search('base64,([^"]+)', page)[1]))
    assert {f"test on {MARKUP}", "new\\nline", *(axes[0] if axes else [MARKUP])} <= shown.keys()
    assert "<b>" not in page


def test_heat_map_joins_leading_axes_and_loses_no_peak():
    values = np.zeros((2, 3, 3000))
    values[1, 2, 1234] = -5
    axes = [["h0", "h1", "h2"], list(map(str, range(3000)))]
    panel = plots.figure(Scores(values, ["a0", "a1"], "patch", axes=axes, view="heatmap")).axes[0]
    assert panel.get_yticklabels()[5].get_text() == "a1.h2"
    assert panel.images[0].get_array()[5].min() == -5 and panel.images[0].get_clim() == (-5, 5)


def test_curve_and_bars_show_the_values():
    curve = Scores([[1, 2], [3, 4]], ["0.1", "1"], "c", axes=[["a", "b"]], view="curve", info={"log_x": True})
    panel = plots.figure(curve).axes[0]
    assert panel.lines[1].get_xydata().tolist() == [[0.1, 2], [1, 4]] and panel.get_xscale() == "log"
    bars = plots.figure(Scores(-np.arange(100), list(map(str, range(100))), "b")).axes[0]
    assert [bar.get_width() for bar in bars.patches] == list(range(-99, -59))
    assert "40 largest of 100" in bars.get_xlabel()
