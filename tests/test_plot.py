"""`jh.plot`: the artists that it makes, and the pixels that they give."""

import io
import itertools
import pickle
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

import jaxharvest as jh
from jaxharvest.plot import attention, circuit, heatmap

mpl.use("Agg")
EFFECTS = np.array([[1.0, -4.0, 0.0], [2.0, 0.5, 3.0]])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def bare():
    return Figure().subplots()


def render(ax):
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[::-1, :, :3].astype(int)


def pixel(picture, ax, row, column):
    x, y = ax.transData.transform((column, row))
    return tuple(picture[int(y), int(x)])


def texts(artists):
    return [artist.get_text() for artist in artists]


def assert_apart_and_inside(artists):
    boxes = [artist.get_window_extent().padded(-0.5) for artist in artists]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(artists[0].figure.bbox.contains(*at) for box in boxes for at in box.corners())


# Heat maps


def test_the_scale_is_centred_on_zero_and_has_a_bar():
    ax = bare()
    assert heatmap(EFFECTS, x="head", y="layer", ax=ax) is ax
    assert not plt.get_fignums()
    (image,) = ax.images
    np.testing.assert_array_equal(image.get_array(), EFFECTS)
    assert image.get_clim() == image.colorbar.ax.get_ylim() == (-4, 4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("head", "layer")
    assert texts(ax.get_xticklabels()) == ["0", "1", "2"]
    assert texts(ax.get_yticklabels()) == ["0", "1"]
    assert ax.yaxis_inverted()
    picture = render(ax)
    negative, zero, positive = (pixel(picture, ax, *at) for at in [(0, 1), (0, 2), (1, 2)])
    assert negative[0] > negative[2]
    assert positive[0] < positive[2]
    assert min(zero) > 240


def sharded(x):
    mesh = jax.make_mesh((2,), ("rows",))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.mark.parametrize(
    ("make", "want"),
    [
        (EFFECTS.tolist, EFFECTS),
        (lambda: jnp.asarray(EFFECTS, jnp.bfloat16), EFFECTS),
        (lambda: sharded(EFFECTS), EFFECTS),
        (lambda: EFFECTS[None, None], EFFECTS),
        (lambda: [jnp.float32(1), -2], [[1, -2]]),
        (lambda: np.array([-128, 1], np.int8), [[-128, 1]]),
        (lambda: [True, False], [[1, 0]]),
    ],
)
def test_arrays_as_people_give_them(make, want):
    (image,) = heatmap(make(), ax=bare()).images
    np.testing.assert_array_equal(image.get_array(), want)
    assert image.get_clim() == (-np.abs(want).max(), np.abs(want).max())


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_zero_is_central_when_no_value_sets_the_scale(value):
    assert heatmap(np.full((2, 2), value), ax=bare()).images[0].norm(0) == 0.5


def test_what_is_not_finite_has_colours_of_its_own():
    values = np.ma.array([0, 2, -2, np.inf, -np.inf, np.nan, 9], mask=[0] * 6 + [1])
    ax = heatmap(values)
    assert ax.images[0].get_clim() == (-2, 2)
    picture = render(ax)
    *colours, masked = (pixel(picture, ax, 0, i) for i in range(7))
    scale = ax.images[0].cmap(np.linspace(0, 1, 256), bytes=True)[:, :3]
    assert [np.abs(scale - x).max(1).min() > 40 for x in colours] == [False] * 3 + [True] * 3
    assert masked == colours[5]
    key = ax.images[0].colorbar.ax.get_legend()
    assert texts(key.get_texts()) == ["inf", "-inf", "NaN"]
    shown = [np.multiply(x.get_facecolor()[:3], 255) for x in key.get_patches()]
    np.testing.assert_allclose(shown, colours[3:], atol=1)


@pytest.mark.parametrize("value", [1.0, -1.0, np.nan])
def test_a_cell_narrower_than_a_pixel_shows(value):
    values = np.zeros(20_000)
    values[[3001, 9002, 15_003]] = value
    ax = heatmap(values)
    picture = render(ax)
    row = picture[int(ax.bbox.intervaly.mean()), int(ax.bbox.x0) + 4 : int(ax.bbox.x1) - 4]
    assert np.count_nonzero(np.diff(row.max(1) < 128)) == 6
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan)[0], values)


@pytest.mark.parametrize(
    ("labels", "want"),
    [
        (np.array(["a", "b", "c"]), ["a", "b", "c"]),
        (range(5, 8), ["5", "6", "7"]),
        (jnp.array([[50256, 1, 2]]), ["50256", "1", "2"]),
        (np.array([0.1, 2, 1e-8], np.float32), ["0.1", "2", "1e-08"]),
        ([b"a", b"\xff", (1, 2)], ["a", r"\xff", "(1, 2)"]),
    ],
)
def test_labels_as_people_give_them(labels, want):
    assert texts(heatmap(EFFECTS, x=labels, ax=bare()).get_xticklabels()) == want
    assert texts(heatmap(EFFECTS.T, y=labels, ax=bare()).get_yticklabels()) == want


# Attention


def test_attention_starts_at_zero_with_a_row_for_each_query():
    ax = attention([[[0.5, 0.5], [0.25, 0.75]]], ["a", " b"])
    assert ax.images[0].colorbar.ax.get_ylim() == (0, 0.75)
    assert ax.images[0].get_array()[1, 0] == 0.25
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("key", "query")
    assert texts(ax.get_xticklabels()) == texts(ax.get_yticklabels()) == ["a", " b"]


@pytest.mark.parametrize(
    ("tokens", "queries", "across", "down"),
    [("abc", None, "abc", "01"), ("ab", None, "012", "ab"), ("abc", ["y", "z"], "abc", "yz")],
)
def test_tokens_label_the_side_that_has_their_length(tokens, queries, across, down):
    ax = attention(np.ones((2, 3)), list(tokens), queries=queries, ax=bare())
    assert texts(ax.get_xticklabels()) == list(across)
    assert texts(ax.get_yticklabels()) == list(down)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_stack_gets_a_panel_for_each_head_on_one_scale(is_given):
    stack = np.arange(12.0).reshape(3, 2, 2)
    panels = attention(stack[None], ["a", "b"], ax=Figure().subplots(3) if is_given else None)
    np.testing.assert_array_equal([ax.images[0].get_array() for ax in panels], stack)
    assert {ax.images[0].get_clim() for ax in panels} == {(0, 11)}
    assert [ax.get_title() for ax in panels] == ["pattern[0]", "pattern[1]", "pattern[2]"]
    panels[0].figure.tight_layout()


@pytest.mark.parametrize("count", [1, 15, pytest.param(200, marks=pytest.mark.slow)])
def test_a_new_figure_fits_every_token(count):
    tokens = [f" token{i}" for i in range(count)]
    ax = attention(np.eye(count), tokens)
    render(ax)
    assert max(ax.figure.get_size_inches()) < {1: 4, 15: 8, 200: 20}[count]
    for labels in ax.get_xticklabels(), ax.get_yticklabels():
        assert texts(labels) == tokens
        assert_apart_and_inside(labels)


def test_small_axes_skip_labels_until_zoomed():
    ax = attention(np.eye(200), [f"t{i}" for i in range(200)], ax=bare())
    render(ax)
    assert texts(ax.get_yticklabels()) == [f"t{i}" for i in ax.get_yticks()]
    assert_apart_and_inside(ax.get_yticklabels())
    ax.set_ylim(13.5, 10.5)
    assert texts(ax.get_yticklabels()) == ["t11", "t12", "t13"]


# Text

SHOWN = {
    r"$\oops$": r"$\oops$",
    r"\$": r"\$",
    " a_b%": " a_b%",
    "\n": r"\n",
    "a\tb\0": r"a\tb\x00",
    "  ": "␣␣",
    "": "''",
    "é中": r"é\u4e2d",
    "\ud83d": r"\ud83d",
}


@pytest.mark.slow
@pytest.mark.parametrize("usetex", [False, True])
def test_tokens_and_names_stay_text(usetex):
    with mpl.rc_context({"text.usetex": usetex}):
        before = dict(mpl.rcParams)
        values = np.where(np.eye(len(SHOWN)), np.nan, 1e-7)
        grid = heatmap(values, x=list(SHOWN), y=r"$\oops$")
        shared = Figure().subplots(1, 2, sharey=True)
        for ax in shared:
            attention(values, list(SHOWN), ax=ax)
        graph = circuit({(name, "$end$"): np.ones(1) for name in SHOWN if name.strip()})
        for ax in grid, shared[0], graph:
            ax.tick_params(reset=True)
            ax.figure.tight_layout()
            ax.figure.savefig(svg := io.StringIO(), format="svg")
            assert "Oblique" not in svg.getvalue(), "Some text is set as mathematics."
        assert dict(mpl.rcParams) == before
    copy = pickle.loads(pickle.dumps(shared[0]))
    assert texts(grid.get_xticklabels()) == texts(copy.get_yticklabels()) == list(SHOWN.values())
    assert {r"$\oops$[0]", r"é\u4e2d[0]", "$end$"} < set(texts(graph.texts))


# Circuits


class Ranked(dict):
    def __init__(self, effects, **ranks):
        super().__init__(effects)
        self.ranks = ranks


def transformer(layers, heads):
    """Random edges from each layer's heads and MLP to all that comes after them."""
    random, layer = np.random.default_rng(0), np.arange(layers)
    edges = {}
    for sender, shape in dict(heads=(layers, heads), mlp=(layers,)).items():
        is_earlier = layer.reshape(-1, *[1] * (len(shape) + 1)) < layer[:, None]
        edges[sender, "final"] = 2 * random.normal(size=shape)
        for receiver in "queries", "keys", "values":
            edges[sender, receiver] = random.normal(size=(*shape, layers, heads)) * is_earlier
    return Ranked(edges, heads=2, mlp=1)


def boxes_of(ax):
    boxes = [patch.get_bbox() for patch in ax.patches if isinstance(patch, FancyBboxPatch)]
    return {x.get_text(): box for x in ax.texts for box in boxes if box.contains(*x.get_position())}


def arrows_of(ax):
    """Each arrow under the names of the boxes at its tail and at its head."""
    boxes = boxes_of(ax)

    def nearest(point):
        return min(boxes, key=lambda x: np.hypot(*point - np.clip(point, *boxes[x].get_points())))

    found = {}
    for arrow in ax.findobj(FancyArrowPatch):
        points = arrow.get_path().vertices  # The shaft, and then a closed triangle.
        found[nearest(points[0]), nearest(points[-3])] = arrow
    return found


def shaft(arrow):
    """An arrow's curve as short segments, without its head."""
    return Path(arrow.get_path().to_polygons(closed_only=False)[0])


def test_the_strongest_edges_are_drawn_by_their_effects():
    edges = {("a", "b"): np.array([[0, -4.0, 0.1], [2, 0, 1]])}
    ax = bare()
    assert circuit(Ranked(edges, a=1), top=3, ax=ax) is ax
    arrows = arrows_of(ax)
    want = {("a[0]", "b[1]"): -4, ("a[1]", "b[0]"): 2, ("a[1]", "b[2]"): 1}
    assert arrows.keys() == want.keys()
    thick, middle, thin = (arrows[pair].get_linewidth() for pair in want)
    assert thick - middle == pytest.approx(2 * (middle - thin))
    assert middle > thin > 0
    for pair, effect in want.items():
        assert arrows[pair].get_edgecolor() == mpl.colormaps["RdBu"](0.5 + effect / 8)
    assert ax.figure.axes[1].get_ylim() == (-4, 4)
    assert not ax.get_xlabel()
    assert len(arrows_of(circuit(Ranked(edges, a=1), ax=bare()))) == 4


@pytest.mark.slow
def test_a_transformer_is_legible_and_in_order():
    edges = transformer(12, 12)
    edges["heads", "queries"][7, 3, 9, 9] = edges["heads", "final"][9, 9] = 9
    ax = circuit(edges)
    render(ax)
    every = {
        (f"{s}{list(i[: edges.ranks[s]])}", f"{r}{list(i[edges.ranks[s] :]) or ''}"): abs(x)
        for (s, r), array in edges.items()
        for i, x in np.ndenumerate(array)
    }
    arrows, boxes = arrows_of(ax), boxes_of(ax)
    assert set(arrows) == set(sorted(every, key=every.get)[-30:])
    assert_apart_and_inside(ax.texts)
    assert min(text.get_fontsize() for text in ax.texts) > 8
    assert max(ax.figure.get_size_inches()) < 13
    for pair, arrow in arrows.items():
        crossed = {x for x in boxes if shaft(arrow).intersects_bbox(boxes[x], filled=False)}
        assert crossed <= set(pair)

    def true_depth(name):
        layer = 12 if name == "final" else int(re.search(r"\d+", name)[0])
        return layer, name.startswith(("heads", "mlp"))

    for a, b in itertools.combinations(boxes, 2):
        assert (true_depth(a) < true_depth(b)) == (boxes[a].y1 < boxes[b].y0)
    assert abs(boxes["queries[9, 9]"].intervalx.mean() - boxes["heads[9, 9]"].intervalx.mean()) < 15


def test_a_slice_on_both_sides_is_one_node_even_with_no_residual_stream():
    # Fewer senders reach `c` than `b`, and the edge that links the two drawn ones is left out.
    edges = {("a", "b"): np.full((5, 2), 0.1), ("b", "c"): np.full((2, 3), 0.1)}
    edges["a", "b"][4, 0], edges["c", "d"] = 3, np.array([0.1, 2, 0.1])
    ax = circuit(edges, top=2, ax=bare())
    corners = [boxes_of(ax)[name].min for name in ("a[4]", "b[0]", "c[1]", "d")]
    assert (np.diff(corners, axis=0) > 20).all(0).any()
    assert sorted(texts(circuit(edges, ax=bare()).texts)) == [
        *(f"{name}[{i}]" for name, size in dict(a=5, b=2, c=3).items() for i in range(size)),
        "d",
    ]
    assert not ax.get_xlabel()


def test_the_result_of_edge_effects():
    def metric(x):
        for i in range(2):
            queries = jh.sow(x * jnp.array([1.0, 2.0]), "queries", mode="append")
            x = x + jh.sow(queries * (i + 2), "heads", mode="append").sum()
        return jh.sow(x, "final")

    edges = jh.edge_effects(metric, {"heads": (0, 1)}, {"queries": (0, 1), "final": ()})(1.0)
    ax = circuit(edges)
    pairs = list(itertools.product(range(2), range(2)))
    assert arrows_of(ax).keys() == {
        *((f"heads[0, {i}]", f"queries[1, {j}]") for i, j in pairs),
        *((f"heads[{layer}, {i}]", "final") for layer, i in pairs),
    }
    order = ["heads[0, 1]", "queries[1, 0]", "heads[1, 0]", "final"]
    assert (np.diff([boxes_of(ax)[name].min for name in order], axis=0) > 15).all(0).any()
    assert not ax.get_xlabel()


def test_chance_zeros_do_not_part_a_layer():
    edges = transformer(4, 4)
    edges["heads", "queries"][0, 0, 2, 1] = 0
    edges["heads", "queries"][1, 2, 2, :2] = 50
    boxes = boxes_of(circuit(edges, top=2, ax=bare()))
    assert (boxes["queries[2, 0]"].min == boxes["queries[2, 1]"].min).any()


def test_nodes_are_ordered_so_that_edges_do_not_cross():
    ax = circuit({("a", "b"): np.eye(4)[[2, 0, 3, 1]]}, ranks={"a": 1}, ax=bare())
    pairs = itertools.combinations(arrows_of(ax).values(), 2)
    assert [shaft(a).intersects_path(shaft(b), filled=False) for a, b in pairs] == [0] * 6


def test_cycles_keep_their_directions():
    edges = {("a", "b"): 1, ("b", "c"): 2, ("c", "a"): 3, ("b", "b"): 4, ("c", "d"): 5}
    assert arrows_of(circuit(edges)).keys() == edges.keys()


def test_nan_is_counted_and_infinity_is_drawn():
    ax = circuit(Ranked({("a", "b"): [np.nan, np.nan, -np.inf, 2, 0]}, a=1))
    arrows = arrows_of(ax)
    assert arrows.keys() == {("a[2]", "b"), ("a[3]", "b")}
    assert ax.figure.axes[1].get_ylim() == (-2, 2)
    assert texts(ax.figure.axes[1].get_legend().get_texts()) == ["-inf"]
    assert ax.get_xlabel() == "Not drawn: 2 edges that are NaN."
    assert circuit({("a", "b"): np.zeros(3)}).get_xlabel() == "Every edge is zero."


@pytest.mark.parametrize(
    ("shapes", "pair", "assumed"),
    [
        ({"ab": (2, 3), "ac": (2, 4), "db": (5, 3)}, ("a[1]", "b[2]"), None),
        ({"aa": (3, 3)}, ("a[2]", "a[2]"), None),
        ({"ab": (2, 3), "cb": ()}, ("a[1, 2]", "b"), None),
        ({"ab": (2, 3), "ac": ()}, ("a", "b[1, 2]"), None),
        ({"ab": (3, 3)}, ("a[2, 2]", "b"), "{'a': 2}"),
        (
            {"hq": (3, 3, 3, 3), "hf": (3, 3), "mq": (3, 3, 3), "mf": (3,)},
            ("h[2, 2]", "q[2, 2]"),
            "{'h': 2, 'm': 1}",
        ),
    ],
)
def test_a_plain_dict_is_split_by_its_shapes_and_a_guess_is_stated(shapes, pair, assumed):
    edges = {tuple(names): np.zeros(shape) for names, shape in shapes.items()}
    next(iter(edges.values())).flat[-1] = 1
    ax = circuit(edges, ax=bare())
    assert list(arrows_of(ax)) == [pair]
    assert ax.get_xlabel().replace("\n", " ").partition("Assumed ranks=")[2][:-1] == (assumed or "")


# Refusals

LONE = {("heads", "final"): np.ones((2, 2))}
REFUSED = {
    "shape (2, 3, 4), but must be [rows, columns]": lambda: heatmap(np.ones((2, 3, 4))),
    "as in `pattern[0, 0]`": lambda: attention(np.ones((2, 3, 4, 4))),
    "shape (0, 3), so it is empty": lambda: heatmap(np.ones((0, 3))),
    "`effects` is one number": lambda: heatmap(1.0),
    "`effects` is complex": lambda: heatmap([1j]),
    "keys ['a']. Pass one entry": lambda: heatmap({"a": EFFECTS}),
    "real numbers, but got ['1']": lambda: heatmap(["1"]),
    "real numbers: setting an array element": lambda: heatmap([[1], [1, 2]]),
    "`effects` is traced": lambda: jax.jit(heatmap)(EFFECTS),
    "`pattern` is traced": lambda: jax.grad(lambda x: attention([x, x]))(1.0),
    "`x` is traced": lambda: jax.jit(lambda x: heatmap([1], x=x))(np.ones(1)),
    "`edges[('heads', 'final')]` is traced": lambda: jax.jit(circuit)(LONE),
    "`x` has 2 labels, but there are 3 columns": lambda: heatmap(EFFECTS, x=["a", "b"]),
    "`y` has more than one axis": lambda: heatmap(EFFECTS, y=np.ones((2, 2))),
    "1 labels, but there are 3 keys and 2 queries": lambda: attention(EFFECTS**2, ["a"]),
    "`tokens` must be a list": lambda: attention(np.eye(2), "ab"),
    "holds -4, but attention weights are never negative": lambda: attention(EFFECTS),
    "is 65 panels": lambda: attention(np.ones((65, 2, 2))),
    "holds 1 axes, but the picture needs 3": lambda: attention(np.ones((3, 2, 2)), ax=bare()),
    "`ax` must be matplotlib axes": lambda: heatmap(EFFECTS, ax=Figure()),
    "Call that function": lambda: circuit(lambda: LONE),
    "but has the key 'ab'": lambda: circuit({"ab": 1}),
    "but is empty": lambda: circuit({}),
    "`top`": lambda: circuit(LONE, top=0),
    "`ranks` maps senders": lambda: circuit(LONE, ranks=2),
    "'head', which is no sender, and lacks 'heads'": lambda: circuit(LONE, ranks={"head": 1}),
    "with ranks {'heads': 3}": lambda: circuit(LONE, ranks={"heads": 3}),
    "no such split fits": lambda: circuit(
        {("a", "b"): np.ones(2), ("a", "c"): np.ones(3), ("d", "b"): np.ones(4)}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_line_and_leave_no_figure(message):
    with pytest.raises(jh.HarvestError, match=f"{re.escape(message)}.*test_plot.py"):
        REFUSED[message]()
    assert not plt.get_fignums()


@pytest.mark.parametrize("draw", [heatmap, attention, circuit])
def test_without_matplotlib_the_error_says_how_to_install_it(draw, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("pip install 'jaxharvest[plot]'")):
        draw(EFFECTS)


def test_importing_jaxharvest_leaves_matplotlib_alone():
    program = "import sys, jaxharvest; jaxharvest.plot; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
