"""Each program makes its NaN on a line that ends in a marker, at a step that is known by hand."""

import collections
import functools
import linecache
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, compiled, import_nnx, jitted_or_not, loop, refused
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest._nans import clock, replay

pytestmark = pytest.mark.sample(1)


def blames(report, primitive, steps=(), scope="", backward=False):
    assert (report.primitive, report.steps, report.scope) == (primitive, steps, scope)
    assert report.backward == backward
    file, _, line = report.source.rpartition(":")
    assert linecache.getline(file, int(line)).endswith("# Here.\n"), report


def root(x):
    return jnp.sqrt(x)  # Here.


def decoy(x):
    return jnp.log(x)


def countdown(x):
    """Goes bad at the step whose index is `x`, and stays so."""
    return x - 1 + 0 * root(x - 0.5)


@jitted_or_not
def test_healthy_code_gives_none_whatever_it_hides(wrap):
    def f(x):
        return jnp.where(x > 0, decoy(x), 0), jnp.var(x), jnp.median(x), jnp.take(x, 1), 1 / (x - x)

    assert jh.first_nan(wrap(f))(jnp.array([-1.0, 2.0])) is None
    assert jh.first_nan(lambda: (None, "text", 1, jax.random.key(0)))() is None


@jitted_or_not
@pytest.mark.parametrize(
    ("f", "steps"),
    [
        (lambda x: loop(countdown, x, 9), (3,)),
        (lambda x: loop(countdown, x, 9, reverse=True), (5,)),
        (lambda x: loop(countdown, x, 9, unroll=2), (3,)),
        (lambda x: lax.while_loop(lambda x: x > -9, countdown, x), (3,)),
        (lambda x: loop(lambda x: loop(jax.checkpoint(countdown), x, 2), x, 3), (1, 1)),
        (lambda x: loop(lambda x: lax.cond(x > 1, lambda x: x - 1, countdown, x), x, 9), (3,)),
        (lambda x: lax.switch(1, [lambda x: decoy(-x), lambda x: root(-x)], x), ()),
        (lambda x: lax.map(root, x - jnp.arange(9.0))[6:], (6,)),
        (lambda x: jax.vmap(lambda x: loop(countdown, x, 9))(jnp.stack([x + 2, x])), (3,)),
        (lambda x: jax.vmap(lambda x: loop(countdown, x, 9))(jnp.stack([x + 2, x]))[0], (5,)),
        (lambda x: loop(countdown, loop(decoy, x, 0), 9), (3,)),
        (lambda x: jax.nn.relu(jax.nn.softplus(root(-x))), ()),
        (lambda x: jh.reap(lambda x: jh.sow(loop(countdown, x, 9), "h"))(x), (3,)),
        (lambda x: lax.platform_dependent(-x, cpu=root, tpu=decoy, default=root), ()),
        (lambda x: jnp.linalg.solve(jnp.eye(2), jnp.stack([x, root(-x)])), ()),
    ],
)
def test_through_control_flow(f, steps, wrap):
    blames(jh.first_nan(wrap(f))(jnp.array(3.0)), "sqrt", steps)


def test_lanes_that_have_left_a_while_loop_are_not_blamed():
    def f(x, n):
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, countdown(c[1])), (0, x))[1]

    hunt = jh.first_nan(jax.vmap(f))
    assert hunt(jnp.array([1.0, 9.0]), jnp.array([1, 5])) is None
    blames(hunt(jnp.array([1.0, 4.0]), jnp.array([1, 5])), "sqrt", (4,))


@pytest.mark.slow
def test_long_and_deep_loops():
    blames(jh.first_nan(lambda x: loop(countdown, x, 10**6))(765_432.0), "sqrt", (765_432,))
    f = countdown
    for _ in range(30):
        f = functools.partial(loop, f, length=1)
    blames(jh.first_nan(lambda x: loop(f, x, 3))(2.0), "sqrt", (2, *[0] * 30))


def test_a_python_loop_compiles_its_step_once():
    def f(x, step=jax.jit(countdown)):  # noqa: B008
        for _ in range(40):
            x = step(x)
        return x

    jh.first_nan(f)(jnp.array(3.0))
    with compilations() as events:
        blames(jh.first_nan(f)(jnp.array(20.0)), "sqrt")
    assert len(events) <= 3


def conv(x):
    return jnp.convolve(x, jnp.ones(2), "same")


def above(x):
    return x[jnp.array([[1, 0], [2, 3]])]


# Each gets [earlier NaN, 1, 1, later NaN], and keeps only what the later one reaches.
MASKS = {
    "where": lambda x: jnp.where(jnp.arange(4) > 0, x, 0).sum(),
    "slice": lambda x: x[1:].sum(),
    "reverse": lambda x: x[::-1][0],
    "gather": lambda x: x[jnp.array([3, 1])].sum(),
    "dynamic slice": lambda x: lax.dynamic_slice(x, (jnp.int32(2),), (2,)),
    "update": lambda x: lax.dynamic_update_slice(x, jnp.ones(1), (0,)).max(),
    "set": lambda x: x.at[jnp.array([0])].set(1.0).sum(),
    "apply": lambda x: x.at[jnp.array([3])].apply(jnp.sin)[1:],
    "segment sum": lambda x: jax.ops.segment_sum(x, jnp.array([0, 0, 1, 1]), 2)[1],
    "pad": lambda x: jnp.pad(jnp.tile(jnp.stack(jnp.split(x, 2)), 2).T, 1)[:, 2],
    "rows": lambda x: (x.reshape(2, 2) @ jnp.ones((2, 3)))[1],
    "columns": lambda x: (jnp.ones((3, 2)) @ x.reshape(2, 2))[:, 1],
    "batched dot": lambda x: jnp.einsum("ib,bij->jb", x.reshape(2, 2), jnp.ones((2, 2, 3)))[:, 1],
    "softmax": lambda x: jax.nn.softmax(x.reshape(2, 2))[1],
    "cumsum": lambda x: jnp.cumsum(x[::-1])[:2],
    "sort": lambda x: lax.sort((-jnp.arange(4), x))[1][0],
    "top k": lambda x: lax.top_k(x.reshape(2, 2), 2)[0][1],
    "convolution": lambda x: conv(x)[3],
    "pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (2,), "VALID")[1],
    "fft": lambda x: jnp.fft.fft(x.reshape(2, 2))[1],
    "cholesky": lambda x: jnp.linalg.cholesky(x.reshape(2, 2, 1) * jnp.eye(2))[1],
    "unread triangle": lambda x: lax.linalg.cholesky(above(x), symmetrize_input=False)[1, 1],
    "eigh": lambda x: lax.linalg.eigh(above(x).T, lower=False, symmetrize_input=False)[0],
    "median": lambda x: jnp.median(x.reshape(2, 2), 1)[1],
    "fallback": lambda x: jnp.where(jnp.isnan(x[0]), x[3], x[0]),
    "power": lambda x: (x ** jnp.array([0.0, 1, 1, 1])).sum(),
    "half": lambda x: x.astype(jnp.bfloat16)[2:].sum(),
    "carry": lambda x: loop(lambda x: jnp.roll(x, 1), x, 2)[1],
}


@pytest.mark.parametrize("name", MASKS)
def test_a_nan_that_is_masked_away_is_not_blamed(name):
    def f(x):
        return MASKS[name](decoy(x[0]) + root(x[1]))

    x = jnp.array([[-1.0, 1, 1, 1], [1, 1, 1, -1]])
    blames(jh.first_nan(jax.jit(f))(x), "sqrt")


@jitted_or_not
def test_an_operation_makes_its_own_nan_beside_one_that_it_inherits(wrap):
    def f(x):
        x = jnp.concatenate([decoy(x), jnp.array([1, jnp.inf, -jnp.inf])])
        return jnp.convolve(x, jnp.ones(2), "same")[3]  # Here.

    blames(jh.first_nan(wrap(f))(-jnp.ones(1)), "conv_general_dilated")


@jitted_or_not
def test_the_earliest_of_those_that_reach_an_output(wrap):
    f = lambda x: dict(z=root(x), a=decoy(x))  # noqa: E731
    report = jh.first_nan(wrap(f))(-1.0)
    blames(report, "sqrt")
    assert "output['z']" in str(report)


@jitted_or_not
def test_backward_passes(wrap):
    def step(h, x):
        with jax.named_scope("layer"), jax.named_scope("norm"):
            return h + jnp.linalg.norm(x), None  # Here.

    loss = lambda xs: lax.scan(step, 0.0, xs)[0]  # noqa: E731
    xs = jnp.ones((5, 2)).at[3].set(0)
    assert jh.first_nan(wrap(loss))(xs) is None
    blames(jh.first_nan(wrap(jax.grad(loss)))(xs), "mul", (3,), "layer/norm", backward=True)


@jitted_or_not
def test_a_masked_nan_that_comes_back_in_the_gradient(wrap):
    f = jax.grad(lambda x: jnp.where(x > 0, root(x), 0.0))
    blames(jh.first_nan(wrap(f))(-1.0), "sqrt")


@jitted_or_not
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "inner jit"])
@pytest.mark.parametrize("kind", ["vjp", "jvp"])
def test_the_line_inside_a_custom_rule(kind, inner, wrap):
    if kind == "vjp":
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, x), lambda x, g: (g * root(x),))
    else:
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, dots: (xs[0], dots[0] * root(xs[0])))
    report = jh.first_nan(wrap(jax.grad(inner(lambda x: 2 * f(x)))))(-1.0)
    blames(report, "sqrt", backward=kind == "vjp")


def test_the_line_is_of_this_call_of_a_warm_function():
    def f(x):
        return jax.nn.softmax(x)  # Here.

    x = jnp.array([jnp.inf, 1.0])
    jax.jit(lambda x: jax.nn.softmax(x))(x)
    for g in (f, jax.jit(f)):
        blames(jh.first_nan(g)(x), "sub")


@pytest.mark.slow
def test_a_flax_layer_is_named_by_its_scope_and_the_users_line():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm(epsilon=0.0)(x)  # Here.

    x = jnp.ones((1, 2))
    report = jh.first_nan(jax.jit(Model().apply))(Model().init(jax.random.key(0), x), x)
    blames(report, "mul", scope="Model/LayerNorm_0")
    assert "normalization.py" in str(report)


@jitted_or_not
@pytest.mark.parametrize("nan", [math.nan, np.array([1, np.nan]), jnp.array(np.nan, "bfloat16")])
def test_a_nan_argument(nan, wrap):
    f = wrap(lambda unused, params, *, x: decoy(x) + 2 * params["w"])
    report = jh.first_nan(f)(nan + 1, {"w": nan}, x=-1.0)
    assert (report.primitive, report.argument, report.steps) == ("argument", "args[1]['w']", ())
    assert "the argument args[1]['w']" in str(report)
    assert jh.first_nan(lambda x: x)(x=nan).argument == "kwargs['x']"


@jitted_or_not
@pytest.mark.parametrize("nan", [math.nan, np.array([1, np.nan]), jnp.array([1, np.nan])])
def test_a_constant(nan, wrap):
    def f(x):
        return jnp.where(x > 0, x, nan)  # Here.

    assert jh.first_nan(wrap(f))(jnp.ones(2)) is None
    blames(jh.first_nan(wrap(f))(-jnp.ones(2)), "constant")


def test_an_index_out_of_range():
    def f(x):
        return jnp.take(x, jnp.array([5]))  # Here.

    blames(jh.first_nan(f)(jnp.ones(2)), "gather")


@pytest.mark.slow
@jitted_or_not
def test_infinities(wrap):
    def f(x):
        masked = jnp.where(jnp.arange(3) > 0, 0, -jnp.inf)
        scores = jnp.exp(x)  # Here.
        return jax.nn.softmax(scores + masked)

    assert jh.first_nan(wrap(f), inf=True)(jnp.ones(3)) is None
    x = jnp.array([1, 1, 200.0])
    assert jh.first_nan(wrap(f))(x).primitive == "sub"
    blames(jh.first_nan(wrap(f), inf=True)(x), "exp")
    assert jh.first_nan(wrap(jnp.exp))(x) is None
    assert jh.first_nan(wrap(jnp.float16), inf=True)(x**3).primitive == "convert_element_type"


def test_python_runs_once_on_real_values(capsys):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(x):
        jax.debug.print("step")
        return countdown(x)

    def f(x, name):
        print(name)
        while x > -9:
            x = step(x)
        return {"name": name, "loss": float(x)}

    blames(jh.first_nan(f)(jnp.array(1.0), "run"), "sqrt")
    assert capsys.readouterr().out == "run\nstep\nstep\n"


def test_a_model_gets_its_updates_once():
    nnx = import_nnx()
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    blames(jh.first_nan(nnx.jit(lambda m, x: root(m(x))))(dropout, -jnp.ones(32)), "sqrt")
    assert dropout.rngs.count[...] == 1


@jitted_or_not
def test_refs(wrap):
    def f(x):
        ref = jax.new_ref(jnp.zeros(3))
        ref[0] = decoy(-x)
        lax.fori_loop(0, 5, lambda i, _: jax.ref.addupdate(ref, 1, root(x - i)), None)
        return ref[1:]

    blames(jh.first_nan(wrap(f))(jnp.array(2.0)), "sqrt", (3,))
    outer = jax.new_ref(jnp.ones(()))
    with refused("a `Ref` that it did not make"):
        jh.first_nan(wrap(lambda: root(-outer[...])))()


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_whose_loops_differ(kind, check_vma, wrap):
    mesh = jax.make_mesh((4,), ("d",), (kind,))

    @jax.shard_map(in_specs=P("d"), out_specs=P(), check_vma=check_vma)
    def f(x):
        x = lax.while_loop(lambda x: x[0] > 9, lambda x: x - 1, x)
        return lax.psum(conv(loop(countdown, jnp.tile(x, 2), 4)), "d")

    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.array([30.0, 9, 2, 14]), NamedSharding(mesh, P("d")))
        blames(jh.first_nan(wrap(f))(x), "sqrt", (2,))


@pytest.mark.parametrize("tiled", [True, False])
def test_a_scattered_sum_keeps_its_elements_apart(tiled):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def f(x):
        return lax.psum_scatter(decoy(x[0]) + root(x[1]), "d", tiled=tiled).reshape(1)

    x = jnp.array([[-1.0, 1], [1, 1], [1, 1], [1, -1]])
    blames(jh.first_nan(jax.jit(lambda x: f(x)[1]))(x), "sqrt")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))

    def f(x, w):
        return jax.nn.softmax(loop(countdown, x, 4) @ w).T.sum(0)

    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.full((4, 2), 9.0).at[3, 0].set(2), NamedSharding(mesh, P("a")))
        w = jax.device_put(jnp.ones((2, 4)), NamedSharding(mesh, P(None, "b")))
        blames(jh.first_nan(jax.jit(f))(x, w), "sqrt", (2,))


def demand(ok):
    if not ok:
        raise RuntimeError("It is too large.")
    return ok


RESHARDS = {
    "get": lambda x, out: root(x).at[np.array([1, 2])].get(out_sharding=out),
    "add": lambda x, out: root(x).at[np.arange(4)].add(x, out_sharding=out),
    "made inside": lambda x, out: jax.sharding.auto_axes(root, out_sharding=out)(x) + 1,
    "made before": lambda x, out: jax.sharding.auto_axes(jnp.sin, out_sharding=out)(root(x)) + 1,
}


@pytest.mark.parametrize("name", RESHARDS)
@pytest.mark.parametrize("spec", [P(), P("d")])
@pytest.mark.parametrize("context", [True, False])
@jitted_or_not
def test_where_the_kind_of_the_mesh_axes_changes(name, spec, context, wrap):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,))
    x = jax.device_put(np.array([1.0, -1.0, 2.0, 3.0]), NamedSharding(mesh, P("d")))
    f = functools.partial(RESHARDS[name], out=NamedSharding(mesh, spec))
    with jax.set_mesh(mesh if context else None):
        blames(jh.first_nan(wrap(f))(x), "sqrt")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("checks", [False, True])
@jitted_or_not
def test_loops_on_both_sides_of_a_change_of_the_mesh(kind, checks, wrap):
    def inner(x):
        x = loop(countdown, x, 2)
        if checks:
            jax.debug.callback(demand, jnp.isfinite(x).all())
        return x

    if kind == AxisType.Auto:
        changed = jax.sharding.explicit_axes(inner, in_sharding=(P("d"),))
    else:
        changed = jax.sharding.auto_axes(inner, out_sharding=P("d"))

    def f(x):
        step = lambda x: lax.cond(x.sum() > 0, changed, jnp.sin, x)  # noqa: E731
        return loop(jnp.sin, loop(step, loop(countdown, x, 1), 2), 2)

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        x = jax.device_put(jnp.array([9.0, 4.0, 9.0, 9.0]), P("d"))
        blames(jh.first_nan(wrap(f))(x), "sqrt", (1, 1))


@jitted_or_not
def test_the_scope_in_the_backward_pass_of_a_checkpoint(wrap):
    def scoped(name, f):
        return jax.named_call(f, name=name)

    f = scoped("a", scoped("a", jax.checkpoint(scoped("b", lambda x: 0 * root(x)))))

    def apart(x):
        y, pullback = scoped("forward", jax.vjp)(f, x)
        return scoped("backward", lambda: pullback(y))()

    gradients = {"": jax.grad(f), "step/": scoped("step", jax.grad(f)), "backward/": apart}
    for outer, g in gradients.items():
        blames(jh.first_nan(wrap(g))(0.0), "mul", (), outer + "a/a/b", backward=True)


def test_objects_that_are_no_pytrees():
    box = types.SimpleNamespace
    report = jh.first_nan(lambda x: box(inner=[box(loss=root(x))]))(-1.0)
    blames(report, "sqrt")
    assert "output.inner[0].loss" in str(report)
    assert jh.first_nan(lambda b: b.w + 1)(box(w=jnp.array(math.nan))).argument == "args[0].w"


@jitted_or_not
def test_a_recomputed_forward_pass_is_no_backward_pass(wrap):
    f = jax.grad(jax.checkpoint(lambda x: jnp.sin(loop(countdown, x, 3))))
    blames(jh.first_nan(wrap(f))(1.0), "sqrt", (1,))


def test_a_healthy_condition_masks_one_that_a_nan_steers():
    @jax.jit
    def f(x, ready):
        ok = ready & (root(x) < 9)
        return jax.pure_callback(demand, ok, ok)

    blames(jh.first_nan(f)(-1.0, True), "sqrt")
    with pytest.raises(jax.errors.JaxRuntimeError, match="It is too large"):
        jh.first_nan(f)(-1.0, False)


def test_an_unrelated_error_is_raised_unchanged():
    error = KeyError("unrelated")

    def f(x):
        root(x)
        raise error

    with pytest.raises(KeyError) as caught:
        jh.first_nan(f)(-1.0)
    assert caught.value is error
    with pytest.raises(ZeroDivisionError):
        jh.first_nan(lambda x: float(root(x)) / 0)(-1.0)
    with pytest.raises(TypeError, match="incompatible shapes"):
        jh.first_nan(lambda x, y: float(root(x[0])) and x + y)(-jnp.ones(2), jnp.ones(3))


@pytest.mark.slow
def test_a_diffrax_solve():
    diffrax = pytest.importorskip("diffrax")

    def solve(level, max_steps):
        def field(t, y, _):
            with jax.named_scope("field"):
                return -y + root(level - t)

        controller = diffrax.PIDController(1e-4, 1e-6)
        options = {"stepsize_controller": controller, "max_steps": max_steps}
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Tsit5(), 0, 2, 0.1, 1.0, **options
        ).ys

    hunt = jh.first_nan(solve)
    assert hunt(jnp.array(5.0), 64) is None
    report = hunt(jnp.array(1.0), 64)
    assert (report.primitive, report.scope.split("/")[-1]) == ("sqrt", "field")
    assert 0 < report.steps[0] < 64
    assert "maximum number of solver steps" in str(report)
    with pytest.raises(RuntimeError, match="maximum number of solver steps"):
        hunt(jnp.array(5.0), 2)


def test_the_report_prints_in_a_few_lines():
    f = jax.named_scope("tank")(lambda x: loop(countdown, x, 9))
    assert str(jh.first_nan(f)(3.0)).splitlines() == [
        "A NaN was made by `sqrt`.",
        f"  source   {__file__}:{root.__code__.co_firstlineno + 1}",
        "  code     return jnp.sqrt(x)  # Here.",
        "  scope    tank",
        "  steps    3",
        "  reaches  output",
    ]


def test_jax_is_left_as_it_was():
    before = dict(vars(type(jnp.ones(1))))
    with jax.debug_nans(True), jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        blames(jh.first_nan(jax.jit(lambda x: loop(countdown, x, 9)))(3.0), "sqrt", (3,))
    assert dict(vars(type(jnp.ones(1)))) == before


def test_refusals(monkeypatch):
    with refused("needs real values", "first_nan(jax.jit(f))"):
        jax.jit(jh.first_nan(root))(1.0)
    with refused("compiled ahead of time"):
        jh.first_nan(compiled(root, 1.0))
    with refused("takes a function"):
        jh.first_nan(1.0)
    values, fickle = iter([-1.0, 1.0, 1.0, 1.0]), jax.extend.core.Primitive("fickle")
    fickle.def_impl(lambda x: x * next(values))
    with refused("did otherwise"):
        jh.first_nan(lambda x: root(fickle.bind(x)))(jnp.array(1.0))
    for module in (clock, replay):
        monkeypatch.setattr(module, "LAST_TIME", 127)
    with refused("counts at most 127 operations"):
        jh.first_nan(lambda x: loop(countdown, x, 999))(500.0)


def test_a_result_in_a_deque_or_a_generator():
    assert jh.first_nan(lambda x: collections.deque([jnp.sqrt(x)]))(-1.0).primitive == "sqrt"
    with refused("lazy `generator`"):
        jh.first_nan(lambda x: (jnp.sqrt(x) for _ in range(2)))(-1.0)
