"""What `_compat.py` assumes of JAX. A failure here names the hook that a new release broke."""

import inspect
import pathlib
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import loops
from jax.experimental import io_callback
from jax.extend.core import primitives

import jaxharvest as jh
from jaxharvest import _compat
from jaxharvest._interpreter.survey import RULES


def only_equation(f, *args):
    return jax.make_jaxpr(f)(*args).eqns[-1]


def test_only_compat_imports_private_jax():
    package = pathlib.Path(_compat.__file__).parent
    users = [path.name for path in package.rglob("*.py") if "jax._src" in path.read_text()]
    assert users == ["_compat.py"]


def test_the_interpreter_knows_nothing_of_harvests():
    for path in (pathlib.Path(_compat.__file__).parent / "_interpreter").glob("*.py"):
        assert "_harvest" not in path.read_text()


def test_importing_installs_no_hook_and_starts_no_backend():
    program = """
from jax._src import xla_bridge
from jax._src.interpreters import batching
before = batching.BatchTrace.process_shard_map
import jaxharvest
assert batching.BatchTrace.process_shard_map is before and not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize(
    "name",
    ["jit", "scan", "while", "cond", "remat", "closed_call", "custom_jvp_call", "custom_vjp_call"],
)
def test_each_rule_has_the_name_of_its_primitive(name):
    assert getattr(primitives, f"{name}_p").name in RULES


def test_scan_counts():
    def f(a, b, xs):
        return lax.scan(lambda c, x: ((c[0] + a, c[1] * x), x + 1), (b, b), xs)

    assert _compat.scan_counts(only_equation(f, 1.0, 2.0, jnp.ones(3)).params) == (1, 2)


def test_jit_params_extends_everything_that_is_per_operand():
    params = only_equation(jax.jit(lambda x: -x), 1.0).params
    wider = _compat.jit_params(params, jax.make_jaxpr(lambda x, y: (x, y))(1.0, 2.0))
    per_operand = [name for name, value in params.items() if isinstance(value, tuple) and value]
    assert {len(wider[name]) for name in per_operand} == {2}


def test_scan_hoists_only_where_we_pin():
    def f(w):
        return lax.scan(lambda h, _: (h * jnp.sin(w), None), w, length=2)[0]

    outside = str([eqn.primitive for eqn in jax.make_jaxpr(jax.grad(f))(1.0).eqns])
    assert ("sin" in outside) == _compat.HOISTS_FROM_SCANS
    for rule in (loops._scan_linearize, loops._scan_partial_eval):
        assert inspect.getsource(rule).count("_scan_known_hoisting(") == _compat.HOISTS_FROM_SCANS
    source = inspect.getsource(loops._scan_partial_eval_custom)
    assert source.count("pe.partial_eval_jaxpr_nounits(") == _compat.HOISTS_FROM_SCANS


def test_splitting_a_while_uses_its_trace_only_to_stage_the_copy():
    source = inspect.getsource(loops._while_partial_eval)
    assert source.count("trace.") == source.count("trace.default_process_primitive(while_p, ") == 2
    assert primitives.while_p in pe.partial_eval_jaxpr_custom_rules


def test_jaxs_own_custom_functions_are_told_from_users():
    ours = jax.custom_jvp(jnp.sin)
    ours.defjvp(lambda xs, dots: (jnp.sin(*xs), dots[0]))
    for f, expected in ((jax.nn.relu, True), (jax.nn.softmax, True), (ours, False)):
        with jax.softmax_custom_jvp(True):
            params = only_equation(f, jnp.ones(2)).params
        assert _compat.is_jax_function(params["call_jaxpr"], _compat.lazy_rule(params)) is expected


def test_unrepeatable_effects_have_the_names_we_look_for():
    def f(ref):
        ref[...] = 1.0
        jax.ref.addupdate(ref, ..., 1.0)
        io_callback(print, None)
        io_callback(print, None, ordered=True)
        jax.debug.print("")

    names = _compat.unrepeatable_effects(jax.make_jaxpr(f)(jax.new_ref(0.0)))
    assert names == ["AccumEffect", "IOEffect", "OrderedIOEffect", "WriteEffect"]


def test_calls_have_names_and_equations_have_lines():
    def mine(x):
        return jax.nn.relu(x)

    call = only_equation(jax.jit(mine), 1.0)
    (inner,) = call.params["jaxpr"].eqns
    assert [_compat.call_name(eqn) for eqn in (call, inner)] == ["mine", "relu"]
    assert _compat.user_line(inner) == f"{__file__}:{inspect.getsourcelines(mine)[1] + 1}"
    assert not _compat.is_jax_code(call.params["jaxpr"])
    assert _compat.is_jax_code(inner.params["call_jaxpr"])


def test_a_body_can_be_traced_again_with_the_types_of_its_devices():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(lambda x: lax.psum(x, "d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    (eqn,) = only_equation(f, jnp.ones(4)).params["jaxpr"].eqns
    assert _compat.named_axes(eqn) == {"d"}
    with _compat.on_devices({"d": 4}, check_vma=True), eqn.ctx.manager:
        again = _compat.trace(lambda x: [x + 1, lax.psum(x, "d")], [eqn.invars[0].aval])
    assert list(map(_compat.varying, again.out_avals)) == [{"d"}, set()]


def test_a_tracer_is_alive_only_during_its_trace():
    seen = []
    jax.make_jaxpr(lambda x: seen.extend([x, _compat.is_alive(x)]))(1.0)
    assert seen[1]
    assert not _compat.is_alive(seen[0])


def test_a_body_that_makes_a_ref_owns_it():
    assert _compat.owns_refs(jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(1.0))
    assert not _compat.owns_refs(jax.make_jaxpr(jnp.sin)(1.0))


def test_a_look_up_has_no_tangent():
    jaxpr = jax.make_jaxpr(lambda x: (jnp.sin(x), jnp.arange(3.0)[jnp.int32(x)]))(1.0)
    assert _compat.has_tangents(jaxpr, [True]) == [True, False]


def test_each_entry_into_a_scope_is_a_new_object_that_derivatives_keep():
    layer = jax.named_call(jnp.sin, name="s")
    eqns = jax.make_jaxpr(jax.grad(lambda x: layer(layer(x))))(1.0).eqns
    forward, backward = (
        {
            id(entry)
            for eqn in eqns
            if _compat.is_transposed(eqn) is transposed
            for entry in _compat.name_stack(eqn)
            if entry.name != "transpose"
        }
        for transposed in (False, True)
    )
    assert len(forward) == 3  # The derivative, and two scopes.
    assert forward == backward


def test_an_entry_that_is_pushed_ends_with_its_scope_and_knows_its_variables():
    entry, seen = types.SimpleNamespace(name="entry", wrap=lambda stack: None), []

    def f(x):
        with jax.named_scope("s"):
            assert _compat.innermost_scope() == "s"
            _compat.push_for_scope(entry)
            seen.append(_compat.variable_of(y := lax.sin(x)))
        return lax.cos(y)

    inside, after = jax.make_jaxpr(jax.vmap(f))(jnp.ones(2)).eqns
    assert [entry in _compat.name_stack(eqn) for eqn in (inside, after)] == [True, False]
    assert seen == inside.outvars


def test_under_a_harvest_the_trace_is_the_one_outside():
    def state():
        return jax.extend.core.get_opaque_trace_state()

    def f(x):
        return state(), _compat.is_alive(x)

    @jax.jit
    def outside(x):
        assert jh.call_and_reap(f, missing="ignore")(x)[0] == (state(), True)

    outside(1.0)
