"""What `_jax/` assumes of JAX. A failure here names the hook that a new release broke."""

import ast
import inspect
import pathlib
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src import pjit
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import loops
from jax._src.lib import _jax as jaxlib
from jax.experimental import checkify, io_callback
from jax.extend import source_info_util
from jax.extend.core import Primitive, primitives, set_current_trace

import jaxharvest as jh
from jaxharvest import _jax
from jaxharvest._jax import traces
from jaxharvest._program import Environment
from jaxharvest._program.registry import higher_order
from jaxharvest._runtime import hooks

HOISTS_FROM_SCANS = hasattr(loops, "_scan_known_hoisting")
PACKAGE = pathlib.Path(jh.__file__).parent


def only_equation(f, *args):
    return jax.make_jaxpr(f)(*args).eqns[-1]


def test_only_one_package_uses_private_jax():
    users = {path.parent for path in PACKAGE.rglob("*.py") if "jax._src" in path.read_text()}
    assert users == {PACKAGE / "_jax"}


def test_the_private_modules_that_we_use():
    imported, on_demand = set(), set()
    for path in (PACKAGE / "_jax").glob("*.py"):
        on_demand.update(re.findall(r'private\(\s*"([\w.]+)"', text := path.read_text()))
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jax._src"):
                imported.update(alias.name for alias in node.names)
    assert len(imported) <= 11, sorted(imported)
    assert on_demand - imported == {
        "flattree",  # For any `scan`, so it is the twelfth that harvests cannot do without.
        *("pjit", "traceback_util", "lax.control_flow.loops"),  # For hooks that may fail.
        *("literals", "dtypes"),  # For `tap`, and a hook that may fail.
        *("array", "callback", "dispatch"),  # For `first_nan`.
        "numpy.array_constructors",  # For a traced plant of a Python or NumPy value.
        "distributed",  # For stores.
    }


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
    assert higher_order(getattr(primitives, f"{name}_p")) is not None


def test_scan_counts():
    def f(a, b, xs):
        return lax.scan(lambda c, x: ((c[0] + a, c[1] * x), x + 1), (b, b), xs)

    assert _jax.scan_counts(only_equation(f, 1.0, 2.0, jnp.ones(3)).params) == (1, 2)


def test_jit_params_extends_everything_that_is_per_operand():
    params = only_equation(jax.jit(lambda x: -x), 1.0).params
    wider = _jax.jit_params(params, jax.make_jaxpr(lambda x, y: (x, y))(1.0, 2.0))
    per_operand = [name for name, value in params.items() if isinstance(value, tuple) and value]
    assert {len(wider[name]) for name in per_operand} == {2}


def test_scan_hoists_only_where_we_pin():
    def f(w):
        return lax.scan(lambda h, _: (h * jnp.sin(w), None), w, length=2)[0]

    outside = str([eqn.primitive for eqn in jax.make_jaxpr(jax.grad(f))(1.0).eqns])
    assert ("sin" in outside) == HOISTS_FROM_SCANS
    for rule in (loops._scan_linearize, loops._scan_partial_eval):
        assert inspect.getsource(rule).count("_scan_known_hoisting(") == HOISTS_FROM_SCANS
    source = inspect.getsource(loops._scan_partial_eval_custom)
    assert source.count("pe.partial_eval_jaxpr_nounits(") == HOISTS_FROM_SCANS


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
        assert _jax.is_jax_function(params["call_jaxpr"], _jax.lazy_rule(params)) is expected


def test_the_rules_given_to_defjvps_can_be_found():
    hooks.install_hooks()
    ours = jax.custom_jvp(jnp.sign)
    ours.defjvps(lambda dot, out, x: dot)
    for f, expected in ((jax.nn.relu, True), (ours, False)):
        params = only_equation(f, jnp.ones(2)).params
        assert _jax.is_jax_function(params["call_jaxpr"], _jax.lazy_rule(params)) is expected


def test_the_options_that_sows_record_exist():
    assert all(list(traces._OPTIONS.values())[i] is not None for i in range(10))
    with jax.enable_x64(True):
        assert _jax.OPTIONS[0].value
    for option in _jax.OPTIONS:
        with option(value := option.value):
            assert option.value == value


def test_unrepeatable_effects_have_the_names_we_look_for():
    def f(ref):
        ref[...] = 1.0
        jax.ref.addupdate(ref, ..., 1.0)
        io_callback(print, None)
        io_callback(print, None, ordered=True)
        jax.debug.print("")

    names = _jax.unrepeatable_effects(jax.make_jaxpr(f)(jax.new_ref(0.0)))
    assert names == ["AccumEffect", "IOEffect", "OrderedIOEffect", "WriteEffect"]


def test_calls_have_names_and_equations_have_lines():
    def mine(x):
        return jax.nn.relu(x)

    call = only_equation(jax.jit(mine), 1.0)
    (inner,) = call.params["jaxpr"].eqns
    assert [_jax.call_name(eqn) for eqn in (call, inner)] == ["mine", "relu"]
    assert _jax.user_line(inner) == f"{__file__}:{inspect.getsourcelines(mine)[1] + 1}"
    assert not _jax.is_jax_code(call.params["jaxpr"])
    assert _jax.is_jax_code(inner.params["call_jaxpr"])


def test_a_body_can_be_traced_again_with_the_types_of_its_devices():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(lambda x: lax.psum(x, "d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    (eqn,) = only_equation(f, jnp.ones(4)).params["jaxpr"].eqns
    assert _jax.named_axes(eqn) == {"d"}
    with _jax.on_devices({"d": 4}, check_vma=True), eqn.ctx.manager:
        again = _jax.trace(lambda x: [x + 1, lax.psum(x, "d")], [eqn.invars[0].aval])
    assert list(map(_jax.varying, again.out_avals)) == [{"d"}, set()]


def test_a_tracer_is_alive_only_during_its_trace():
    seen = []
    jax.make_jaxpr(lambda x: seen.extend([x, _jax.is_alive(x)]))(1.0)
    assert seen[1]
    assert not _jax.is_alive(seen[0])


def test_a_body_that_makes_a_ref_owns_it():
    assert _jax.owns_refs(jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(1.0))
    assert not _jax.owns_refs(jax.make_jaxpr(jnp.sin)(1.0))


def test_a_look_up_has_no_tangent():
    jaxpr = jax.make_jaxpr(lambda x: (jnp.sin(x), jnp.arange(3.0)[jnp.int32(x)]))(1.0)
    assert _jax.has_tangents(jaxpr, [True]) == [True, False]


def test_each_entry_into_a_scope_is_a_new_object_that_derivatives_keep():
    layer = jax.named_call(jnp.sin, name="s")
    eqns = jax.make_jaxpr(jax.grad(lambda x: layer(layer(x))))(1.0).eqns
    forward, backward = (
        {
            id(entry)
            for eqn in eqns
            if _jax.is_transposed(eqn) is transposed
            for entry in _jax.name_stack(eqn)
            if entry.name != "transpose"
        }
        for transposed in (False, True)
    )
    assert len(forward) == 3  # The derivative, and two scopes.
    assert forward == backward


def test_an_entry_that_is_pushed_ends_with_its_scope_and_knows_what_it_made():
    entry, seen = types.SimpleNamespace(name="entry", wrap=lambda stack: None), []

    def f(x):
        with jax.named_scope("s"):
            assert _jax.innermost_scope() == "s"
            _jax.push_for_scope(entry)
            y = lax.sin(x)
            seen.extend(_jax.is_made_in(value, entry) for value in (x, y))
        return lax.cos(y)

    inside, after = jax.make_jaxpr(jax.vmap(f))(jnp.ones(2)).eqns
    assert [entry in _jax.name_stack(eqn) for eqn in (inside, after)] == [True, False]
    assert seen == [False, True]


def test_under_a_harvest_the_trace_is_the_one_outside():
    def state():
        return jax.extend.core.get_opaque_trace_state()

    def f(x):
        return state(), _jax.is_alive(x)

    @jax.jit
    def outside(x):
        assert jh.call_and_reap(f, missing="ignore")(x)[0] == (state(), True)

    outside(1.0)


def test_a_jit_is_dispatched_by_the_function_that_we_hook():
    assert "= _run_python_pjit(" in inspect.getsource(pjit._cpp_pjit)
    assert {"params", "out_tree"} <= set(pjit.PjitParams._fields)
    assert _jax.is_jit(jax.jit(len))
    assert _jax.dispatches_at_once()
    jax.eval_shape(lambda: _jax.is_untransformed() and pytest.fail("Under a trace."))


def test_cpp_dispatch_is_keyed_by_the_trace():
    f, x = jax.jit(lambda x: -x), jnp.ones(2)
    f(x), f(x)
    with set_current_trace(jax.core.Trace()), pytest.raises(NotImplementedError):
        f(x)


def test_our_hooks_are_not_taken_for_a_users_line():
    jh.reap(jnp.sin, missing="ignore")(1.0)
    eqn = only_equation(lambda x: jax.jit(lax.sin)(x), 1.0)
    assert __file__ in source_info_util.summarize(eqn.source_info)


def test_two_inlined_calls_are_kept_apart_and_checkify_is_marked():
    jh.reap(jh.tap(jnp.sin), missing="ignore")(1.0)
    early = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    layer = jax.jit(jax.named_call(lax.sin, name="s"), inline=early)
    with _jax.keeping_scopes(True):
        first, second = map(_jax.name_stack, jax.make_jaxpr(lambda x: layer(layer(x)))(1.0).eqns)
        checked = only_equation(checkify.checkify(lax.sin), 1.0)
    assert first[0].name == "inlined"
    assert first[0] is not second[0]
    assert [entry.name for entry in _jax.name_stack(checked)] == ["checkify"]


def test_an_equations_own_lines_stop_where_its_jaxpr_begins():
    def inner(x):
        return lax.sin(x)

    line = inspect.getsourcelines(inner)[1]
    eqn = only_equation(lambda x: inner(x), 1.0)
    assert _jax.own_lines(eqn) == (f"{__file__}:{line + 1}", f"{__file__}:{line + 4}")


def test_a_custom_rule_gets_its_own_lines():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward := lambda _, g: (lax.cos(g),))
    hooks.install_hooks()
    _jax.install(_jax.RULE_LINES)
    with _jax.rule_lines(True):
        eqn = only_equation(jax.grad(f), 1.0)
    assert _jax.user_line(eqn) == f"{__file__}:{backward.__code__.co_firstlineno}"


def test_only_a_primitive_that_is_defined_by_jax_operations_has_an_implementation():
    mine = Primitive("mine")
    mine.def_impl(lambda x: lax.cos(x))
    mine.def_abstract_eval(lambda x: x)
    assert _jax.implementation(only_equation(mine.bind, 1.0)).eqns[0].primitive is lax.cos_p
    assert _jax.implementation(only_equation(lax.cos, 1.0)) is None


def test_a_nan_is_followed_into_the_calls_that_a_harvest_cannot_enter():
    def bad(x):
        return jnp.log(-x)

    mapped = jax.custom_batching.custom_vmap(bad)
    mapped.def_vmap(lambda size, batched, x: (x, True))

    def solved(x):
        return lax.custom_linear_solve(lambda v: v, x, lambda _, b: bad(b))

    for f in (lax.composite(bad, "our.op"), mapped, solved):
        assert jh.first_nan(f)(jnp.ones(2)).primitive == "log"


def test_each_way_to_read_an_array_is_watched():
    for read in (bool, float, jax.device_get, lambda x: x.item(), lambda x: x.tolist()):
        x, seen = jnp.ones(()), []
        with _jax.watching_reads(lambda x, _, seen=seen: seen.append(id(x))):
            read(x)
        assert id(x) in seen, read
    seen.clear()
    float(x)
    assert not seen


def test_callbacks_that_are_compiled_already_are_watched():
    @jax.jit
    def f(x):
        jax.debug.callback(lambda _: None, x)
        return io_callback(lambda x: x, x, jax.pure_callback(lambda x: x, x, x))

    def listener(callback, run, *args):
        seen.append(callback)
        return run(*args)

    x, seen = jax.block_until_ready(f(jnp.ones(()))), []
    jax.effects_barrier()
    with _jax.watching_callbacks(listener):
        f(x)
        jax.effects_barrier()
    assert set(map(id, seen)) == {id(eqn.params["callback"]) for eqn in f.trace(x).jaxpr.eqns}


def test_effects_work_again_after_a_callback_has_raised():
    def call(callback):
        jax.jit(lambda: io_callback(callback, None, ordered=True))()
        jax.effects_barrier()

    with pytest.raises(jax.errors.JaxRuntimeError, match="division by zero"):
        call(lambda: 1 / 0)
    _jax.forget_failed_effects()
    seen = []
    call(lambda: seen.append(1))
    assert seen == [1]


def test_a_custom_function_says_whether_it_has_run():
    states = []

    class Spy(jax.core.Trace):
        def process_custom_jvp_call(self, primitive, fun, jvp, args, /, **params):
            states.append(_jax.has_run(fun))
            outs = fun.call_wrapped(*args)
            states.append(_jax.has_run(fun))
            _jax.forget_run(fun)
            states.append(_jax.has_run(fun))
            return fun.call_wrapped(*args) and outs

    f, x = jax.custom_jvp(lambda x: x), jnp.ones(())
    f.defjvps(lambda dot, *_: dot)
    with set_current_trace(Spy()):
        f(x)
    assert states == [False, True, False]


def test_a_platforms_branch_is_found_by_name():
    here = jax.default_backend().replace("gpu", "cuda")
    assert _jax.own_platform([("other",), (here,), None]) == 1
    assert _jax.own_platform([("other",), None]) == 1


def test_a_write_is_outside_if_the_ref_is_given_or_closed_over():
    ref = jax.new_ref(0.0)

    def write(ref):
        ref[...] = 1.0

    functions = [lambda: write(ref), jax.jit(lambda: write(ref)), lambda: write(jax.new_ref(0.0))]
    assert [_jax.writes_outside(jax.make_jaxpr(f)()) for f in functions] == [True, True, False]


def test_a_type_from_outside_can_be_made_to_vary_inside():
    mesh, outside = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)), jax.typeof(1.0)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=None)
    def f(x):
        assert _jax.type_inside(outside, over=["d"]) == jax.typeof(_jax.vary(1.0, {"d"}))

    jax.make_jaxpr(f)(jnp.ones(4))


def test_the_key_value_service_has_the_calls_that_a_store_makes():
    assert _jax.shared_keys() is None  # In a single process.
    calls = {"key_value_set", "blocking_key_value_get", "key_value_delete"}
    assert calls <= set(dir(jaxlib.DistributedRuntimeClient))


def test_copying_an_equation_stages_what_binding_it_would():
    def f(x):
        with jax.named_scope("inner"):
            y = jnp.sin(x) * 2
        with jax.threefry_partitionable(not jax.threefry_partitionable.value):
            return jnp.cos(y).astype(jnp.bfloat16)

    def copied(jaxpr, x):
        env = Environment.of(jaxpr, [x])
        with jax.named_scope("outer"):
            env.run(jaxpr.eqns)
        return env.read(jaxpr.jaxpr.outvars)

    def bound(jaxpr, x):
        with jax.named_scope("outer"):
            return _jax.evaluate(jaxpr, x)

    def staged(how, x):
        jaxpr = jax.make_jaxpr(lambda x: how(traced, x))(x)
        places = [(str(e.source_info.name_stack), _jax.user_line(e), e.ctx) for e in jaxpr.eqns]
        return str(jaxpr), places

    traced = jax.make_jaxpr(f)(jnp.ones(2))
    for x in jnp.ones(2), jnp.ones((3, 4)):  # With other types, it must not copy.
        assert staged(copied, x) == staged(bound, x)
    first = traced.eqns[0]
    alone = jax.make_jaxpr(lambda x: _jax.copy_into_trace(first, [x], first.source_info))
    assert [eqn.primitive.name for eqn in alone(jnp.ones(2)).eqns] == ["sin"]
