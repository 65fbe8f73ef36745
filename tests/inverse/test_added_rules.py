"""Rules for another library's primitives give the true inverse, or say what they lack."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jacobians import check, points
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxharvest as jh
from jaxharvest._inverse.execution.run import Binding
from jaxharvest._inverse.graph.masks import ALL
from jaxharvest._inverse.graph.rule import InverseRule, Obstacle, Step
from jaxharvest._inverse.rules.added import register_inverse
from jaxharvest._inverse.rules.scalars import UNARY, ScalarInverse

X = jnp.array([0.5, 1.0, 2.0])
NAMES = (f"test_added{i}" for i in itertools.count())


def define(f, rule):
    primitive = Primitive(next(NAMES))
    primitive.def_impl(f)
    primitive.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    register_inverse(primitive, rule)
    return primitive.bind


def box_cox(x, k):
    return (x**k - 1) / k


BOX_COX = ScalarInverse(
    inverse=lambda y, k: (k * y + 1) ** (1 / k),
    log_slope=lambda x, y, k: (k - 1) * jnp.log(x),
    image=lambda y, k: k * y + 1 > 0,
    point=(1.0, 0.0, 1.0),
)


def scaled_flip(x, k):
    return k * x[::-1]


class ScaledFlip(InverseRule):
    def __init__(self, slip=None):
        self.slip = slip

    def backward(self, op, state):
        (x, k), (y,), slip = op.ins, op.outs, self.slip
        if slip != "eager" and (state.credit(y) is not ALL or state.known(k) is not ALL):
            yield Obstacle.partly_known(op)
            return

        def record(run):
            if run.mode.log_det and slip != "add":
                run.add(op, jnp.log(run.read(k)))

        def solve(run):
            record(run)
            value = (run.read(y) / run.read(k))[::-1]
            if slip != "write":
                run.write(x, Binding(value[:1] if slip == "shape" else value))

        def measure(run):
            record(run)
            if slip != "evaluate":
                run.evaluate(op)

        spends, solves, reads = [(y, ALL)], [(x, ALL)], [(k, ALL)]
        parts = {"swap": (solves, spends), "count": (spends, solves + reads)}
        reads = [] if slip == "reads" else reads
        yield Step([op], *parts.get(slip, (spends, solves)), solve, measure, reads)


def coupling(layer):
    return lambda x: jnp.concatenate([x[:3], layer(x[3:], jnp.exp(x[:3]))])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "rule"), [(box_cox, BOX_COX), (box_cox, lambda *_: BOX_COX), (scaled_flip, ScaledFlip())]
)
def test_an_added_rule_matches_the_jacobian(f, rule):
    x = points(6, low=0.5)
    with jax.enable_x64():
        expected = jnp.linalg.slogdet(jax.jacfwd(coupling(f))(x))[1]
    check(coupling(define(f, rule)), x, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (BOX_COX._replace(log_slope=None), "have a `log_slope`"),
        (BOX_COX._replace(point=(1.0, 0.0)), "a value for each further operand"),
        (lambda *_: None, "give formulas or an `Obstacle`"),
        (ScaledFlip("swap"), "spend only results"),
        (ScaledFlip("count"), "solve for 3 elements, as it spends, not 6"),
        (ScaledFlip("reads"), "list each operand"),
        (ScaledFlip("write"), "`run.write` each operand"),
        (ScaledFlip("shape"), r"shape \(3,\), not \(1,\)"),
        (ScaledFlip("add"), "`run.add` its log-determinant"),
        (ScaledFlip("evaluate"), r"`run.evaluate\(op\)`"),
    ],
)
def test_a_slip_in_a_rule_is_named(rule, message):
    f = coupling(define(scaled_flip, rule))
    with pytest.raises(
        jh.HarvestError, match=f"The inverse rule of `test_added.* must .*{message}"
    ):
        jax.eval_shape(lambda x: (jh.ildj(f)(x), jh.call_and_ldj(f)(x)), jnp.ones(6))


@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize(
    ("field", "formula"),
    [
        ("inverse", lambda y, k: (k * y) ** 2),
        ("log_slope", lambda x, y, k: k * jnp.log(x)),
        ("image", lambda y, k: k * y + 1 < 0),
    ],
)
def test_a_wrong_formula_is_named(field, formula, chosen):
    rule = BOX_COX._replace(**{field: formula})
    f = coupling(define(box_cox, (lambda *_: rule) if chosen else rule))
    with pytest.raises(jh.HarvestError, match=f"must have the right `{field}`, but at x = "):
        jax.jit(jh.inverse(f))(jnp.ones(6))


@pytest.mark.slow
def test_the_formulas_of_jaxs_own_primitives_pass_the_trial():
    for name in ("sqrt", "rsqrt", "cbrt", "acos", "acosh", "erf_inv", "log", "tanh"):
        f = getattr(jax.lax, name)
        jax.eval_shape(jh.ildj(define(f, UNARY[name])), X)
    for k in (1e-4, 50.0):  # Differences resolve neither a gentle nor a saturated function.
        rule = ScalarInverse(
            lambda y, k=k: jnp.arctanh(y - 1) / k,
            lambda x, y, k=k: jnp.log(k) - 2 * jnp.log(jnp.cosh(k * x)),
            point=(0.0, 1.0),
        )
        jax.eval_shape(jh.ildj(define(lambda x, k=k: 1 + jnp.tanh(k * x), rule)), X)


def test_a_rule_may_not_read_what_is_unknown():
    layer = define(scaled_flip, ScaledFlip("eager"))
    with pytest.raises(jh.HarvestError, match="must read only what is"):
        jh.inverse(lambda x: layer(x, x))(X)


def test_terms_for_each_element_are_refused():
    layer = define(scaled_flip, ScaledFlip())
    with pytest.raises(jh.HarvestError, match="reduce_ildj"):
        jh.ildj(lambda x: layer(x, X), reduce_ildj=False)(X)


@pytest.mark.parametrize("shifts", [[0.0, 0.0, 0.0], [5.0, 1.0, 0.0]])
def test_a_copied_operand_is_solved_for_where_the_others_are_usable(shifts):
    formulas = ScalarInverse(
        inverse=lambda y, b, k: (y - b) / k,
        log_slope=lambda x, y, b, k: jnp.log(jnp.abs(k)),
        usable=lambda b, k: k != 0,
        point=(0.0, 0.0, 0.0, 1.0),
    )
    affine = define(lambda x, b, k: k * x + b, formulas)

    def f(x, k):
        return affine(jnp.broadcast_to(x, (3,)), jnp.array(shifts), k)

    k = jnp.array([0.0, 0.0, 2.0])
    assert jax.jit(jh.inverse(f, 0.0))(f(1.5, k), k=k) == 1.5


def test_mistakes_in_registering():
    with pytest.raises(jh.HarvestError, match="takes a primitive first"):
        register_inverse("name", BOX_COX)
    with pytest.raises(jh.HarvestError, match="an instance of `InverseRule`"):
        register_inverse(Primitive("test_class"), ScaledFlip)
    with pytest.raises(jh.HarvestError, match="has a rule for a primitive named `exp`"):
        register_inverse(Primitive("exp"), BOX_COX)
