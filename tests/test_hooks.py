"""Each hook is broken in turn, as a new JAX might. What needs it is refused, and the rest works."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax
from jax.experimental import checkify, io_callback

import jaxharvest as jh
from jaxharvest import _jax, state
from jaxharvest._density.samplers import SAMPLERS
from jaxharvest._effects.mirror import DERIVATIVES
from jaxharvest._host import proxies
from jaxharvest._jax.host import STAND_INS
from jaxharvest._jax.versions import private
from jaxharvest._runtime import hooks as runtime
from jaxharvest._tap import hooks as tap

ALL = (
    *runtime.HOOKS,
    *tap.HOOKS,
    STAND_INS,
    DERIVATIVES,
    _jax.CONVERSIONS,
    _jax.RULE_LINES,
    _jax.CALLBACKS,
    _jax.READS,
)
HOOKS = {hook.subject: hook for hook in ALL}
X = np.float32([1, -2])


def uninstall(*hooks):
    for hook in (_jax.RULE_LINES, *hooks):  # That one is on top of another.
        hook._undo.close()
        hook.works, hook.failure = None, ""
    proxies._class_of.cache_clear()


def missing(patch):
    return patch._replace(key="gone")


def bypassed(patch):
    return patch._replace(wrap=lambda original: original)


@contextlib.contextmanager
def on_a_new_jax(hook=None, damage=None):
    hooks = [hook] if hook else ALL
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(jax, "__version__", "9.9.9")
        if hook:
            *rest, last = hook.patches()
            if damage is bypassed:
                rest = list(map(bypassed, rest))
            changes.setattr(hook, "patches", lambda: [*rest, damage(last)])
            changes.setattr(hook, "needed_by", hook.needed_by)
        uninstall(*hooks)
        try:
            yield
        finally:
            uninstall(*hooks)
            changes.undo()
            _jax.install(*ALL)


def site(x):
    return jh.sow(x, "h", mode="clobber")


def layer(x):
    with jax.named_scope("layer"):
        return 2 * x


def branching(x, site=site):
    return lax.cond(x > 0, site, lambda x: site(-10 * x), x)


def doubling(x, site=site):
    return lax.while_loop(lambda x: abs(x) < 4, lambda x: site(2 * x), x)


def scanning(x, site=site):
    return lax.scan(lambda h, _: (h * site(x), None), x, length=2)[0]


def solving(x, site=site):
    return lax.custom_linear_solve(lambda v: 2 * v, x, lambda _, b: site(b / 2), symmetric=True)


def with_rule(x):
    f = jax.custom_jvp(lambda x: 2 * x)
    f.defjvps(lambda dot, out, x: 2 * dot)
    return f(site(x))


def on_devices(x):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(site, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


def assigning(x):
    state.variable("v", lambda: 0.0)
    state.assign("v", 3 * x)
    return state.variable("v", lambda: 0.0)


def bad_rule(x):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (jnp.log(-g),))
    return jax.grad(f)(x)


def reaped(f, x=1.0):
    return next(iter(jh.reap(f)(x).values()))


def nan_in(f):
    return jh.first_nan(f)(jnp.ones(())).primitive == "log"


def plain(x):
    return x


EARLY = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# For each hook, a program that needs it, and a similar one that does not, with its result.
CASES = {
    "`vmap` of `cond`": (
        lambda: reaped(jax.vmap(jax.jit(branching)), X),
        (lambda: reaped(jax.vmap(lambda x: site(branching(x, plain))), X), [1, 20]),
    ),
    "`vmap` of `while_loop`": (
        lambda: reaped(jax.vmap(doubling), X),
        (lambda: jax.vmap(lambda x: reaped(doubling, x))(X), [4, -4]),
    ),
    "`vmap` of `shard_map`": (
        lambda: reaped(jax.vmap(on_devices), X),
        (lambda: reaped(on_devices, X), [X]),
    ),
    "derivatives of `while_loop`": (
        lambda: reaped(lambda x: jax.linearize(doubling, x)[1](x)),
        (lambda: reaped(doubling), 4),
    ),
    "derivatives of `scan`": (
        lambda: reaped(jax.grad(scanning)),
        (lambda: reaped(jax.grad(lambda x: site(scanning(x, plain))), 2.0), 8),
    ),
    "derivatives of `custom_linear_solve`": (
        lambda: reaped(jax.grad(solving)),
        (lambda: reaped(jax.grad(lambda x: site(solving(x, plain))), 2.0), 1),
    ),
    "the tracing of custom rules": (
        lambda: reaped(with_rule),
        (lambda: reaped(lambda x: site(jax.nn.relu(x)), X), [1, 0]),
    ),
    "`checkify` of `while_loop`": (
        lambda: reaped(checkify.checkify(doubling)),
        (lambda: reaped(checkify.checkify(scanning)), 1),
    ),
    "the end of a `named_scope`": (
        lambda: reaped(jh.tap(layer)),
        (lambda: reaped(site), 1),
    ),
    "the constants of a jaxpr": (
        lambda: reaped(jh.tap(layer)),
        (lambda: nan_in(lambda x: jnp.log(-x)), True),
    ),
    "the inlining of `jit`": (
        lambda: reaped(jh.tap(jax.jit(layer, inline=EARLY)), jnp.ones(())),
        (lambda: reaped(jh.tap(jax.jit(layer)), jnp.ones(())), 2),
    ),
    "the scopes of `checkify`": (
        lambda: reaped(jh.tap(checkify.checkify(layer))),
        (lambda: checkify.checkify(lambda x: reaped(jh.tap(layer), x))(1.0)[1], 2),
    ),
    "`vmap`": (
        lambda: reaped(jh.tap(jax.vmap(layer)), X),
        (lambda: reaped(jax.vmap(jh.tap(layer)), X), 2 * X),
    ),
    "the conversion of NumPy arrays": (
        lambda: reaped(jh.tap(layer), X),
        (lambda: reaped(jh.tap(layer), jnp.ones(())), 2),
    ),
    "`jvp` and `linearize`": (
        lambda: state.pure(jax.grad(assigning))({}, 0, 1.0),
        (lambda: jax.grad(lambda x: state.pure(assigning)({}, 0, x)[0])(1.0), 3),
    ),
    "the source lines of custom rules": (
        lambda: nan_in(bad_rule),
        (lambda: nan_in(lambda x: jnp.log(-jax.nn.relu(x))), True),
    ),
    "callbacks": (
        lambda: nan_in(lambda x: jnp.log(-io_callback(plain, x, x))),
        (lambda: nan_in(lambda x: jnp.log(-x)), True),
    ),
    "the reads of arrays": (
        lambda: nan_in(lambda x: jnp.log(-x)),
        (lambda: reaped(jh.tap(layer)), 2),
    ),
}
REFUSING = ["`custom_vmap`", "high-level primitives"]
OPTIONAL = ["the dispatch of `jit`", "`get_opaque_trace_state`", _jax.CONVERSIONS.subject]
each_damage = pytest.mark.parametrize("damage", [missing, bypassed])


def test_every_hook_has_a_case():
    assert sorted(HOOKS) == sorted([*CASES, *REFUSING, *OPTIONAL])


def test_every_hook_passes_its_check_whatever_is_around_the_first_harvest():
    with on_a_new_jax(), jax.disable_jit(), jax.enable_x64(True), jh.sowing():
        jax.make_jaxpr(jax.vmap(lambda x: _jax.install(*ALL)))(X)
        assert [hook.subject for hook in ALL if not hook.works] == []


@pytest.mark.sample(8)
@each_damage
@pytest.mark.parametrize("subject", [name for name in CASES if HOOKS[name].patches()])
def test_only_what_needs_a_broken_hook_is_refused(subject, damage):
    needs_it, (other, expected) = CASES[subject]
    with on_a_new_jax(HOOKS[subject], damage):
        for _ in range(2):
            with refused("JAX 9.9.9", subject, "JAX 0.10.2 to 0.12.2 work", __file__):
                needs_it()
        same(other(), expected)
        same(jax.vmap(branching)(X), [1, 20])


def test_a_refusal_names_the_site():
    with on_a_new_jax(HOOKS["`vmap` of `cond`"], bypassed), refused("'h'", "has no effect"):
        reaped(jax.vmap(branching), X)


@each_damage
def test_constructs_without_a_rule_stay_refused(damage):
    mapped = jax.custom_batching.custom_vmap(site)
    mapped.def_vmap(lambda size, batched, x: (x, True))
    with on_a_new_jax(HOOKS["`custom_vmap`"], damage):
        with refused("'h'", "inside `custom_vmap`"):
            reaped(jax.vmap(mapped), X)
        same(reaped(site), 1)
    with on_a_new_jax(HOOKS["high-level primitives"], damage):
        with _jax.option_set("remat3", True), refused("'h'", "jax_remat3"):
            reaped(jax.grad(jax.checkpoint(lambda x: site(x))))
        same(reaped(jax.checkpoint(site)), 1)


@each_damage
@pytest.mark.parametrize("subject", OPTIONAL)
def test_an_optional_hook_is_skipped(subject, damage):
    with on_a_new_jax(HOOKS[subject], damage):
        same(jh.call_and_reap(jax.jit(lambda x: site(x) + 1))(X), (X + 1, {"h": X}))
        assert HOOKS[subject].works is False


def test_everything_is_refused_if_jax_also_hides_what_needs_a_hook():
    hook = HOOKS["`vmap` of `cond`"]
    with on_a_new_jax(hook, bypassed):
        hook.needed_by = lambda primitive, params: False
        with refused("JAX 9.9.9", "`vmap` of `cond`"):
            reaped(site)


def test_a_hook_with_a_missing_target_patches_nothing():
    hook = HOOKS["derivatives of `while_loop`"]
    first, _ = hook.patches()
    with on_a_new_jax(hook, missing):
        original = first.get()
        reaped(site), reaped(site)
        assert first.get() is original


def test_a_missing_private_name_is_refused_at_its_use():
    with refused("private part of JAX has moved", "JAX 0.10.2 to 0.12.2 work"):
        private("callback", "gone")


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.slow
def test_a_feature_installs_its_own_hooks_and_cannot_break_the_import():
    run("""
import sys, jax, jax.extend, jax.experimental.checkify
from jax._src import callback, checkify, source_info_util
from jax._src.interpreters import ad, batching, partial_eval as pe

names = ("literals", "dtypes", "array", "callback", "dispatch", "distributed")
hidden = {name: sys.modules[name] for name in (f"jax._src.{name}" for name in names)}
sys.modules.update(dict.fromkeys(hidden))  # To import one of them is now an error.

def targets():
    return (
        batching.batch, ad.jvp, pe.inline_jaxpr_into_trace, checkify.checkify_jaxpr_flat,
        pe.DynamicJaxprTrace.new_const, source_info_util.extend_name_stack.__exit__,
        callback.io_callback_impl,
    )

before = targets()
import jaxharvest as jh
sys.modules.update(hidden)
assert jh.reap(lambda x: jh.sow(x, "x"))(1.0) == {"x": 1} and targets() == before
""")


def test_our_rule_for_a_sharded_cond_is_not_given_to_plain_jax():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))

    def on_lanes(f):
        def device(xs, y):
            return jax.vmap(jax.jit(f), (0, None))(xs, y)

        specs = dict(in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
        return jax.jit(jax.shard_map(device, mesh=mesh, **specs))(np.float32([1, -2, 3, 4]), 5.0)

    def outcome():
        try:
            return str(on_lanes(lambda x, y: lax.cond(x > 0, lambda y: y * x, lambda y: y + x, y)))
        except ValueError as error:
            return str(error)

    uninstall(HOOKS["`vmap` of `cond`"])
    before = outcome()
    # The plant brings the same types into a `cond`, which is batched after the harvest has ended.
    same(on_lanes(lambda x, y: jh.plant(branching)({"h": jh.at[...].add(y)}, x)), [6, 25, 8, 9])
    assert outcome() == before


@pytest.mark.slow
def test_plain_jax_is_the_same_after_every_hook_is_installed():
    run("""
import jax, jax.numpy as jnp, jaxharvest as jh
from jax import lax

jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))
f = jax.custom_jvp(lambda x: 2 * x)
f.defjvps(lambda dot, out, x: dot)

def outcomes():
    def lanes(x, y):
        return lax.cond(x[0] > 0, jnp.sin, lambda y: jnp.ones(4), y)

    def loop(w):
        return lax.scan(lambda h, _: (f(h) * jnp.sin(w), None), w, length=2)[0]

    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((4, 4)), jax.P("d"))
        for axes in ((0, 0), (0, None), (1, 1)):
            try:
                y = x.sum(0) if axes[1] is None else x
                yield jax.jit(jax.vmap(lanes, axes)).lower(x, y).as_text()
            except Exception as error:
                yield repr(error)
    yield from (str(jax.make_jaxpr(g)(1.0)) for g in (loop, jax.grad(jax.checkpoint(loop))))

before = list(outcomes())
jh.reap(jh.tap(jax.named_call(jnp.sin, name="s")))(1.0)
jh.first_nan(jnp.log)(-1.0), jh.state.pure(jnp.sin)({}, 0, 1.0)
jax.clear_caches()
assert list(outcomes()) == before
""")


@pytest.mark.parametrize("damage", [missing, bypassed])
def test_without_the_hook_into_samplers_every_density_is_refused(damage):
    with on_a_new_jax(SAMPLERS, damage), refused("9.9.9", "hook into the samplers"):
        jh.log_prob(jax.random.normal)(0.0)
    same(jh.log_prob(jax.random.exponential)(2.0), -2)
