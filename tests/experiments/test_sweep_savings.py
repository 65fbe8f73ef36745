"""What an exact sweep skips, shares and batches, and that none of it changes a result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, jitted_or_not, normal, refused, same, temporaries
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest._sweep import repeats, schedule

pytestmark = pytest.mark.sample(1)
DEPTH = 6
WS, X = normal(DEPTH, 4, 4) / 2, normal(2, 4, seed=1)


def planted(metric, axes, *args, value=0.0, name="h"):
    """The sweep, as one plant for each index."""
    shape = jax.eval_shape(jh.reap(metric), *args)[name].shape
    value, sizes = np.broadcast_to(value, shape), [shape[axis] for axis in axes]

    @jax.jit
    def run(*index):
        at = tuple(dict(zip(axes, index, strict=True)).get(i, np.s_[:]) for i in range(len(shape)))
        return jh.plant(metric)({name: jh.at[at].set(jnp.asarray(value)[at])}, *args)

    results = np.stack([run(*index) for index in np.ndindex(*sizes)])
    return results.reshape(*sizes, *results.shape[1:])


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def batch_of(sweep, *args):
    """How many runs share the `sin` of a metric whose other arrays have two axes."""
    eqns = equations(jax.make_jaxpr(sweep)(*args))
    shapes = [eqn.outvars[0].aval.shape for eqn in eqns if eqn.primitive is lax.sin_p]
    return max(shape[0] if len(shape) == 3 else 1 for shape in shapes)


def scanned(layer, ws, x, **options):
    return lax.scan(lambda h, w: (layer(h, w), None), x, ws, **options)[0]


def unrolled(layer, ws, x):
    return functools.reduce(layer, ws, x)


def with_rule(f):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda *args: (f(*args), args), lambda args, _: args)
    return custom


MODELS = {
    "scanned": scanned,
    "unrolled": unrolled,
    "reversed": functools.partial(scanned, reverse=True),
    "indexed": lambda layer, ws, x: lax.fori_loop(0, DEPTH, lambda i, h: layer(h, ws[i]), x),
    "wrapped": lambda layer, ws, x: jax.jit(scanned, static_argnums=0)(
        jax.checkpoint(layer), ws, x
    ),
    "custom": lambda layer, ws, x: with_rule(functools.partial(scanned, layer))(ws, x),
    "two scans": lambda layer, ws, x: scanned(
        layer, ws[3:], layer(scanned(layer, ws[:2], x), ws[2])
    ),
    "nested": lambda layer, ws, x: scanned(
        lambda h, group: scanned(layer, group, h), ws.reshape(2, 3, 4, 4), x
    ),
    "in pairs": lambda layer, ws, x: scanned(
        lambda h, pair: unrolled(layer, pair, h), ws.reshape(3, 2, 4, 4), x
    ),
}


class Counter:
    """An identity that counts its runs, and has no effect that would keep a sweep from sharing."""

    runs = 0

    def __call__(self, x):
        def count(x):
            self.runs += 1
            return x

        return jax.pure_callback(count, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.slow
@pytest.mark.sample(3)
@jitted_or_not
@pytest.mark.parametrize("model", MODELS)
def test_what_lies_before_a_patch_runs_once(model, wrap):
    before, after, embedding = Counter(), Counter(), Counter()

    def layer(h, w):
        return h + after(append(jnp.tanh(before(h) @ w)))

    def metric(ws, x):
        return jnp.sin(MODELS[model](layer, ws, embedding(x))).sum()

    axes = (0, 1, 2) if model in ("nested", "in pairs") else (0, 1)
    got = jax.block_until_ready(wrap(jh.sweep(metric, "h", axes=axes, value=1.0))(WS, X))
    later = len(X) * sum(range(DEPTH))
    assert (embedding.runs, before.runs) == (1, DEPTH + later)
    assert after.runs - later - len(X) * DEPTH in (DEPTH - 1, DEPTH)
    same(got, planted(metric, axes, WS, X, value=1.0), 1e-5)


@pytest.mark.slow
def test_tapped_layers_and_a_reference_that_follows_them_run_once():
    layers, reference = Counter(), Counter()

    def metric(ws, x):
        h = x
        for i, w in enumerate(ws):
            with jax.named_scope(f"layer{i}"):
                h = jnp.tanh(layers(h) @ w)
        return (h * reference(x)).sum()

    tapped = jh.tap(metric, {"h": "layer*"})
    got = jax.block_until_ready(jh.sweep(tapped, "h", axes=0, value=1.0)(WS, X))
    assert (layers.runs, reference.runs) == (DEPTH + sum(range(DEPTH)), 1)
    same(got, planted(tapped, (0,), WS, X, value=1.0), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [scanned, unrolled])
def test_nothing_is_recorded_that_no_run_starts_from(model):
    layers, embedding = Counter(), Counter()

    def metric(ws, x):
        return model(lambda h, w: jnp.tanh(layers(append(h)) @ w), ws, embedding(x)).sum()

    got = jax.block_until_ready(jh.sweep(metric, "h", axes=1, value=1.0)(WS, X))
    assert (embedding.runs, layers.runs) == (1, len(X) * DEPTH)
    same(got, planted(metric, (1,), WS, X, value=1.0), 1e-5)


@pytest.mark.slow
def test_a_run_whose_patch_reaches_no_result_skips_every_layer():
    counter = Counter()

    def metric(ws, x):
        return unrolled(lambda h, w: append(jnp.tanh(counter(h) @ w)), ws, x)[-1].sum()

    got = jax.block_until_ready(jh.sweep(metric, "h", axes=(0, 1), value=1.0)(WS, X))
    assert counter.runs == DEPTH + len(X) * sum(range(DEPTH))
    same(got, planted(metric, (0, 1), WS, X, value=1.0), 1e-5)


@jitted_or_not
@pytest.mark.parametrize("read", ["select", "ys"])
def test_a_loop_stops_after_the_last_step_that_the_metric_reads(read, wrap):
    counter = Counter()

    def model(ws, x):
        return lax.scan(lambda h, w: (h := append(jnp.tanh(counter(h) @ w), "g"), h), x, ws)[1]

    def metric(ws, x):
        if read == "ys":
            return model(ws, jh.sow(x, "h"))[2].sum()
        x = jh.sow(x, "h")
        return jh.reap(model, select=jh.at[2])(ws, x)["g"].sum()

    got = jax.block_until_ready(wrap(jh.sweep(metric, "h", axes=0, value=1.0))(WS, X))
    assert counter.runs == 3 * len(X)
    same(got, [metric(WS, X.at[i].set(1)).item() for i in range(len(X))], 1e-5)


@pytest.mark.slow
def test_layers_of_two_kinds_before_a_patch_run_once():
    counter = Counter()

    def layer(h, w):
        h = counter(h)
        return lax.cond(w[0, 0] > 0, lambda: append(h @ w), lambda: jnp.sin(append(h @ w.T)))

    metric = lambda ws, x: scanned(layer, ws, x).sum()  # noqa: E731
    got = jax.block_until_ready(jh.sweep(metric, "h", axes=0, value=1.0)(WS, X))
    assert counter.runs == DEPTH + sum(range(DEPTH))
    same(got, planted(metric, (0,), WS, X, value=1.0), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("memory", [1, 2**20])
def test_the_ys_of_skipped_steps_are_those_of_the_unpatched_run(reverse, memory):
    def metric(ws, x):
        def step(h, w):
            return jnp.tanh(append(h @ w)), (h.sum(), jax.random.normal(jax.random.key(0)) * h)

        h, (sums, hs) = lax.scan(step, x, jnp.tile(ws, (3, 1, 1)), reverse=reverse)
        return hs + h + sums[:, None, None]

    got = jh.sweep(metric, "h", axes=(2, 0), value=1.0, memory=memory)(WS, X)
    same(got, planted(metric, (2, 0), WS, X, value=1.0), 1e-5)


def plain(ws, x, model=scanned, after=lambda h: h):
    return jnp.sin(after(model(lambda h, w: append(jnp.tanh(h @ w)), ws, x))).sum()


@pytest.mark.slow
def test_the_programs_do_not_grow_with_the_depth_of_a_scan():
    def programs(depth):
        sweep, ws = jh.sweep(plain, "h", axes=(0, 2), batch_size=2), normal(depth, 4, 4)
        with compilations() as events:
            sweep(ws, X)
        return len(events), len(list(equations(jax.make_jaxpr(sweep)(ws, X))))

    assert programs(7) == programs(70)


def test_they_grow_in_proportion_to_unrolled_layers():
    def size(depth):
        sweep = jh.sweep(functools.partial(plain, model=unrolled), "h", axes=0, batch_size=1)
        return len(list(equations(jax.make_jaxpr(sweep)(normal(depth, 4, 4), X))))

    assert size(40) < 4 * size(10)


def test_runs_that_start_together_make_a_batch():
    sweep = functools.partial(jh.sweep, plain, "h", axes=(0, 1, 2))
    sizes = [batch_of(sweep(**kw), WS, X) for kw in ({}, {"batch_size": 3}, {"memory": 1})]
    assert sizes == [8, 3, 1]
    assert 1 < batch_of(sweep(memory=2e3), WS, X) < 8


@pytest.mark.slow
@pytest.mark.parametrize("model", ["scanned", "unrolled", "indexed"])
@pytest.mark.parametrize("memory", [2**21, 2**24])
def test_it_keeps_to_its_memory(model, memory):
    def metric(ws, x):
        def layer(h, w):
            w = w.astype(
                np.float32
            )  # Larger than the budget for all layers, and used on each side.
            return h + append(jnp.tanh(h @ w)) @ w.T

        return MODELS[model](layer, ws, x).sum()

    ws, x = normal(DEPTH, 512, 512).astype(jnp.bfloat16), normal(32, 512)
    sweep = jh.sweep(metric, "h", axes=(0, 2), memory=memory)

    def one_at_a_time(ws, x):
        def run(i):
            return jh.plant(metric)({"h": jh.at[i // 512, :, i % 512].set(0)}, ws, x)

        return lax.map(run, jnp.arange(DEPTH * 512))

    assert temporaries(sweep, ws, x) < memory + temporaries(one_at_a_time, ws, x)


@pytest.mark.parametrize("model", ["scanned", "indexed", "nested"])
def test_weights_are_not_recorded(model):
    def metric(ws, x):
        def layer(h, w):
            w = w.astype(jnp.bfloat16).T.astype(h.dtype)
            return append(jnp.cumsum(h, 0) @ w) @ w

        return MODELS[model](layer, ws, x)[-1].sum()  # So the last layer is taken out of its loop.

    eqns = equations(jax.make_jaxpr(jh.sweep(metric, "h", axes=0))(WS, normal(9, 4)))
    stacked = [v.aval.shape for e in eqns if e.primitive is lax.scan_p for v in e.outvars]
    assert {shape[-2:] for shape in stacked if len(shape) > 2 and shape[-1] == 4} == {(9, 4)}


@pytest.mark.slow
def test_a_long_loop_records_only_some_of_its_steps():
    x, ws = normal(64, 64), normal(1000, 1, 1)
    metric = lambda ws, x: scanned(lambda h, w: append(jnp.sin(h + w)), ws, x).sum()  # noqa: E731
    small, large = (jh.sweep(metric, "h", axes=0, memory=2**n) for n in (20, 26))
    assert temporaries(small, ws, x) < 2**20 < 1000 * x.nbytes < temporaries(large, ws, x)
    same(small(ws, x), large(ws, x), 1e-4)


@pytest.mark.slow
def test_a_large_cache_in_a_light_loop_is_recorded_at_few_steps():
    def metric(cache, x):
        def step(carry, t):
            cache = carry[0].at[t].set(carry[1])
            return (cache, append(jnp.tanh(cache[t // 2] + 1))), None

        return lax.scan(step, (cache, x), jnp.arange(64))[0][1].sum()

    args, sweep = (normal(4096, 16), normal(16)), jh.sweep(metric, "h", axes=0, batch_size=1)
    assert temporaries(sweep, *args) < 16 * args[0].nbytes
    same(sweep(*args), planted(metric, (0,), *args), 1e-5)


@pytest.mark.slow
def test_neither_a_gradient_nor_a_large_result_takes_memory_for_each_run():
    ws, x = normal(DEPTH, 64, 64), normal(128, 64)
    sweep = jh.sweep(plain, "h", axes=(0, 1))
    gradient = jax.grad(lambda *args: sweep(*args).sum())
    assert temporaries(gradient, ws, x) < 4 * temporaries(jax.grad(plain), ws, x)
    sweep = jh.sweep(lambda x: jnp.sin(jh.sow(x, "h")), "h", axes=0, batch_size=2)
    assert temporaries(sweep, x) < 8 * x.nbytes


def test_another_token_does_not_compile_again():
    def metric(x, words, right, wrong):
        logits = jh.sow(x, "h") @ words.T
        return logits[-1, right] - logits[-1, wrong]

    sweep, words = jh.sweep(metric, "h", axes=1), normal(997, 4)
    sweep(X, words, 3, 500)
    with compilations() as events:
        got = sweep(X, words, -1, 40)
    assert not events
    same(got, planted(lambda x: metric(x, words, -1, 40), (1,), X), 1e-5)


@pytest.mark.sample(2)
@pytest.mark.parametrize("setting", ["debug_key_reuse", "transfer_guard"])
@pytest.mark.slow
def test_debugging_options_find_no_fault_of_ours(setting):
    def metric(ws, x):
        def layer(h, row):
            return append(h @ row[0]) * jax.random.normal(row[1], h.shape)

        return scanned(layer, (ws, jax.random.split(jax.random.key(0), DEPTH)), x).sum()

    sweep = jh.sweep(metric, "h", axes=(0, 1))
    with getattr(jax, setting)("disallow" if setting == "transfer_guard" else True):
        got = sweep(WS, X)
    same(got, planted(metric, (0, 1), WS, X), 1e-5)


@pytest.mark.parametrize("part", ["all", "head"])
def test_a_model_that_leaves_its_shardings_to_the_compiler(part):
    def metric(ws, x, auto=lambda f: f):
        if part == "all":
            return auto(functools.partial(scanned, lambda h, w: append(h @ w)))(ws, x).sum(1)
        return auto(jnp.matmul)(scanned(lambda h, w: append(h @ w), ws, x), 2 * ws[0]).sum(1)

    want, auto = planted(metric, (0, 2), WS, X), jax.sharding.auto_axes(out_sharding=P("d"))
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        same(jh.sweep(metric, "h", axes=(0, 2))(WS, jax.device_put(X, P("d")), auto), want, 1e-5)


_unbatchable_p = Primitive("unbatchable")
_unbatchable_p.def_abstract_eval(lambda x: x)
_unbatchable_p.def_impl(lambda x: x)
mlir.register_lowering(_unbatchable_p, lambda _, x: [x])


def draw(h, impl):
    return h + jax.random.normal(jax.random.key((9 * h[0, 0]).astype(int), impl=impl), h.shape)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("after", "is_batched"),
    [
        (lambda h: lax.cond(h[0, 0] > 0, jnp.cos, jnp.negative, h), False),
        (lambda h: lax.while_loop(lambda h: abs(h).sum() < 9, lambda h: 2 * abs(h) + 1, h), False),
        (lambda h: Counter()(h), False),
        (_unbatchable_p.bind, False),
        (lambda h: draw(h, "rbg"), False),
        (lambda h: draw(h, "threefry2x32"), True),
        (lambda h: lax.fori_loop(0, 2, lambda i, h: lax.switch(i, [jnp.cos, abs], h), h), True),
        (lambda h: h + Counter()(X), True),
    ],
)
def test_runs_are_batched_only_if_that_changes_nothing(after, is_batched):
    metric = functools.partial(plain, after=after)
    sweep = jh.sweep(metric, "h", axes=(0, 2))
    assert batch_of(sweep, WS, X) == (4 if is_batched else 1)
    same(sweep(WS, X), planted(metric, (0, 2), WS, X), 1e-5)


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("place", ["before", "inside", "after"])
@pytest.mark.slow
def test_each_run_has_its_effects_in_order(place, wrap):
    seen = []

    def noted(h, where):
        if where == place:
            jax.debug.callback(lambda x: seen.append(float(x)), h.sum(), ordered=True)
        return h

    def metric(ws, x):
        layer = lambda h, w: noted(append(jnp.tanh(h @ w)), "inside")  # noqa: E731
        return noted(scanned(layer, ws, noted(x, "before"), reverse=True), "after").sum()

    got = wrap(jh.sweep(metric, "h", axes=(1, 0)))(WS, X)
    jax.effects_barrier()
    swept, seen[:] = seen[:], []
    same(got, planted(metric, (1, 0), WS, X), 1e-5)
    jax.effects_barrier()
    same(np.array(swept), np.array(seen), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [scanned, unrolled])
def test_derivatives_keep_to_the_rules_of_the_metric(model):
    def metric(ws, x, n):
        doubled = jax.custom_vjp(lambda h: h)
        doubled.defvjp(lambda h: (h, None), lambda _, ct: (2 * ct,))
        fixed = lax.while_loop(lambda y: y.sum() < n, lambda y: y + 1, jnp.zeros(4))
        return plain(ws, x + fixed, model, doubled)

    def by_plants(x):
        return sum(jh.plant(metric)({"h": jh.at[i, 0].set(0)}, WS, x, 2) for i in range(DEPTH))

    sweep = jh.sweep(metric, "h", axes=(0, 1))
    same(jax.grad(lambda x: sweep(WS, x, 2)[:, 0].sum())(X), jax.grad(by_plants)(X), 1e-5)


def test_a_jitted_sweep_of_a_custom_rule_that_closes_over_an_array():
    def metric(x, n):
        return with_rule(with_rule(lambda h: jh.sow(h, "h") * np.full(4, n)))(x).sum()

    same(jax.jit(jh.sweep(metric, "h", axes=0), static_argnums=1)(X, 2), 2 * X.sum(1)[::-1], 1e-5)


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_examples_and_results(kind, wrap):
    def metric(ws, x):
        h, ys = lax.scan(lambda h, w: (append(jnp.tanh(h @ w)), h.sum(1)), x, ws)
        return h.sum(1) + ys.sum(0)

    want = planted(metric, (2, 0), WS, X)
    mesh, sweep = jax.make_mesh((2,), ("d",), (kind,)), wrap(jh.sweep(metric, "h", axes=(2, 0)))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("d")))
    with jax.set_mesh(mesh):
        same(sweep(WS, x), want, 1e-5)
    if wrap is not jax.jit or kind == AxisType.Auto:  # As for a plant, `jit` needs the mesh set.
        same(sweep(WS, x), want, 1e-5)


@pytest.mark.slow
def test_64_bits_everywhere_or_in_one_block():
    def metric(ws, x):
        with jax.enable_x64(True):
            return plain(ws.astype(np.float64), x.astype(np.float64)).astype(np.float32)

    want = planted(plain, (0, 2), WS, X)
    same(jh.sweep(metric, "h", axes=(0, 2))(WS, X), want, 1e-5)
    with jax.enable_x64(True):
        same(jh.sweep(metric, "h", axes=(0, 2))(WS, X), want, 1e-5)


@pytest.mark.parametrize("memory", [0, -1, 0.5, "1GB", True, None])
def test_a_wrong_budget(memory):
    with refused("`memory`, in bytes, must be a positive integer"):
        jh.sweep(plain, "h", axes=0, memory=memory)


@pytest.mark.slow
@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("model", ["scanned", "unrolled", "wrapped"])
def test_only_the_logits_that_the_metric_reads_are_computed(model, wrap):
    def metric(ws, x, words, token):
        logits = MODELS[model](lambda h, w: append(jnp.tanh(jnp.cumsum(h, 1) @ w)), ws, x) @ words.T
        return logits[:, -1, token] - logits[:, -1, 7]

    args = WS, normal(2, 5, 4), normal(997, 4), 900
    sweep = jh.sweep(metric, "h", axes=(0, 2))
    same(wrap(sweep)(*args), planted(metric, (0, 2), *args), 1e-5)
    eqns = equations(jax.make_jaxpr(sweep)(*args))
    assert max(e.outvars[0].aval.size for e in eqns if e.primitive is lax.dot_general_p) < 997


def test_each_example_keeps_its_own_position_without_jit():
    def metric(ws, x, ends):
        h = jnp.tanh(jh.sow(x, "h") @ ws[0])
        return h[jnp.arange(len(x)), ends].sum()

    args, shapes = (WS, normal(6, 5, 4), np.array([4, 0, -1, 2, 3, 1])), set()
    with pytest.MonkeyPatch.context() as patch:
        narrow = schedule.narrow

        def watched(jaxpr):
            narrowed = narrow(jaxpr)
            shapes.update(
                e.outvars[0].aval.size for e in narrowed.eqns if e.primitive is lax.tanh_p
            )
            return narrowed

        patch.setattr(schedule, "narrow", watched)
        same(jh.sweep(metric, "h", axes=1)(*args), planted(metric, (1,), *args), 1e-5)
    assert shapes == {6 * 4}


PRODUCTS = {
    "left": lambda h, w: h @ w,
    "right": lambda h, w: jnp.einsum("df,btd->fbt", w, h).transpose(1, 2, 0),
    "heads": lambda h, w: jnp.einsum("bhtd,hdf->btf", _heads(h), w.reshape(4, 64, 256)),
    "half": lambda h, w: jnp.dot(
        *(a.astype("bfloat16") for a in (h, w)), preferred_element_type="f"
    ),
}


def _heads(h):
    return h.reshape(2, 16, 4, 64).swapaxes(1, 2)


def causal(ws, x, product="left"):
    def layer(h, w):
        return append(jnp.tanh(PRODUCTS[product](jnp.cumsum(h, 1) / 8, w)))

    return scanned(layer, ws, x).sum(2)


@pytest.fixture
def short_sweeps_too(monkeypatch):
    monkeypatch.setattr(repeats, "_FEWEST_IN_ALL", 0)


@pytest.fixture
def rows(monkeypatch, short_sweeps_too):
    """How many rows each product of a batch has multiplied."""
    counts, product = [], repeats._product

    def counted(params, a, b):
        if len(params["dimension_numbers"][0][0]) == a.ndim - 1:
            count = lambda _: (counts.append(len(a)), np.float32(0))[1]  # noqa: E731
            a = a + jax.pure_callback(count, jnp.float32(0), a).astype(a.dtype)
        return product(params, a, b)

    monkeypatch.setattr(repeats, "_product", counted)
    return counts


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("product", PRODUCTS)
def test_positions_that_a_patch_cannot_change_are_multiplied_once(product, rows):
    ws, x = normal(2, 256, 256) / 16, normal(2, 16, 256)
    metric = functools.partial(causal, product=product)
    got = jh.sweep(metric, "h", axes=(0, 2))(ws, x)
    same(got, planted(metric, (0, 2), ws, x), 3e-2 if product == "half" else 1e-4)
    if product != "right":  # Where `rows` counts the matrix too.
        assert rows == [np.ceil(0.6 * 16 * 32)]


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e-30])
def test_no_change_is_too_small_or_too_odd_for_that(value, short_sweeps_too):
    def metric(w, x):
        return (jh.sow(x, "h") @ w)[..., 0]

    w, x = abs(normal(256, 256)), jnp.zeros((2, 16, 256))
    want = np.where(np.eye(16)[:, None].repeat(2, 1), value * w[:, 0].sum(), 0)
    np.testing.assert_allclose(jh.sweep(metric, "h", axes=1, value=value)(w, x), want, 1e-5)


@pytest.mark.slow
def test_a_vmap_of_the_sweep_computes_each_product_once(short_sweeps_too):
    ws, xs = normal(2, 256, 256) / 16, normal(2, 2, 16, 256)
    sweep = jh.sweep(causal, "h", axes=(0, 2))
    mapped = jax.vmap(sweep, (None, 0))
    same(mapped(ws, xs), np.stack([sweep(ws, x) for x in xs]), 1e-4)
    compares = [
        any(eqn.primitive is lax.cummax_p for eqn in equations(jax.make_jaxpr(f)(ws, x)))
        for f, x in ((sweep, xs[0]), (mapped, xs))
    ]
    assert compares == [True, False]


@pytest.mark.slow
def test_rows_that_differ_only_in_their_last_number(short_sweeps_too):
    metric = lambda w, x: (jh.sow(x, "h") @ w).sum(2)  # noqa: E731
    w, x = normal(256, 256), normal(2, 16, 256)
    value = x.at[..., -1].set(0)
    got = jh.sweep(metric, "h", axes=1, value=value)(w, x)
    same(got, planted(metric, (1,), w, x, value=value), 1e-4)
