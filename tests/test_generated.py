import contextvars

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import (
    bijections,
    cases,
    curves,
    cuts,
    densities,
    effects,
    faults,
    nans,
    programs,
    scopes,
    stops,
    sweeps,
)

import jaxharvest as jh
from jaxharvest._base.context import Setting
from jaxharvest._sweep import stages

pytestmark = pytest.mark.sample(1)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_control_flow_agrees_with_the_oracle(first):
    outcomes = [cases.check(seed, transforms=False) for seed in range(first, first + 10)]
    assert outcomes.count("right") >= 9, outcomes


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 80, 10))
def test_transformations_agree_with_the_oracle(first):
    outcomes = [cases.check(seed, transforms=True) for seed in range(first, first + 10)]
    assert outcomes.count("right") >= 7, outcomes


def test_the_sample_covers_every_construct():
    ops = set().union(*(cases.Case(seed, True).ops for seed in range(80)))
    assert ops >= {*programs.CONTROL, *programs.CUSTOM, *programs.TRANSFORMS}


def test_the_oracle_notices_a_wrong_reap(monkeypatch):
    sow = jh.sow
    monkeypatch.setattr(jh, "sow", lambda v, *a, **kw: (sow(jnp.flip(v), *a, **kw), v)[1])
    case = cases.Case(0, False)
    case.program = (programs.Sow("s", "strict", "x", True),)
    case.f, case.infos = programs.as_function(case.program), cases.layouts.analyse(case.program)
    case.plants, case.edits, case.reaped = {}, {}, {"s": (None, False, None)}
    with pytest.raises(AssertionError, match="Not equal"):
        case.check()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 24, 4))
def test_a_cut_agrees_with_a_plant_and_the_oracle(first):
    assert "right" in [cuts.check(seed) for seed in range(first, first + 4)]


@pytest.mark.slow
def test_a_derivative_through_a_cut_that_lanes_share_and_may_not_reach():
    assert cuts.check(61037) == "right"


@pytest.mark.slow
def test_the_oracle_notices_an_effect_that_a_cut_repeats(monkeypatch):
    cut = jh.cut

    def repeating(f, name, step):
        return lambda *args: (f(*args), cut(f, name, step=step)(*args))[1]

    monkeypatch.setattr(jh, "cut", repeating)
    with pytest.raises(AssertionError, match="the effects"):
        [cuts.check(seed) for seed in range(0, 24, 2)]


@pytest.mark.parametrize("first", range(0, 48, 6))
@pytest.mark.slow
def test_sweeps_agree_with_a_run_of_the_oracle_for_each_index(first):
    outcomes = [sweeps.check(seed) for seed in range(first, first + 6)]
    assert outcomes.count("right") >= 5, outcomes


@pytest.mark.slow
def test_the_oracle_notices_a_run_that_starts_too_late(monkeypatch):
    shifted = stages._shifted
    monkeypatch.setattr(stages, "_shifted", lambda note, begin, *a: shifted(note, begin + 1, *a))
    with pytest.raises(AssertionError, match="the run"):
        [sweeps.check(seed) for seed in range(100, 110)]


BIJECTIONS = (*range(11), 18)


@pytest.mark.parametrize("seed", BIJECTIONS)
@pytest.mark.slow
def test_random_bijections_invert(seed):
    bijections.Case(seed).check(gradients=seed % 2 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", BIJECTIONS[::3])
def test_random_bijections_invert_in_single_precision(seed):
    bijections.Case(seed).check_single_precision()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", bijections.FAMILIES, ids=lambda family: family.__name__)
def test_further_families_of_bijections_compose(family, seed):
    bijections.Case(seed, family=family).check(gradients=not seed)
    assert bijections.Case(seed, True, family).check_lossy() in ("refused", "marked")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_curves_invert_in_their_far_tails(seed):
    curves.Case(seed, [np.float32, np.float64][seed % 2]).check()


@pytest.mark.slow
def test_the_oracle_notices_a_root_that_is_slightly_off():
    case = curves.Case(0, np.float32)
    f = case.f
    case.f = lambda x, weights=None, m=jnp: f(x * (1 + 1e-4 * (m is np)), weights, m)
    with pytest.raises(AssertionError, match="not strictly ordered"):
        case.check()


@pytest.mark.slow
def test_a_lossy_step_yields_no_number():
    outcomes = {bijections.Case(seed, lossy=True).check_lossy() for seed in range(16)}
    assert outcomes == {"refused", "marked"}


def test_the_sample_of_bijections_covers_every_family():
    names = {name for seed in BIJECTIONS for name in bijections.Case(seed).names}
    b = bijections
    for family in (b.ELEMENTWISE, b.MOVEMENT, b.LINEAR, b.COUPLED, b.WRAPPERS, b.HALVING):
        assert len(names & family.keys()) >= 2
    for family in (b.PIECEWISE, b.MONOTONE, b.AUTOREGRESSIVE, b.ASSUMED):
        assert names & family.keys()


def test_the_oracle_notices_a_wrong_log_det(monkeypatch):
    ildj = jh.inverse_and_ildj

    def wrong(f):
        return lambda y, p: (ildj(f)(y, p=p)[0], ildj(f)(y, p=p)[1] + 1e-6)

    monkeypatch.setattr(jh, "inverse_and_ildj", wrong)
    case = bijections.Case(0)
    case.f, case.options = (lambda x, p: x + p), {}
    with pytest.raises(AssertionError, match="Not equal"):
        case.check()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 24, 8))
def test_tapped_scopes_agree_with_plain_python(first):
    outcomes = [scopes.check(seed) for seed in range(first, first + 8)]
    assert outcomes.count("right") >= 7, outcomes


def test_the_oracle_notices_a_wrong_tap(monkeypatch):
    tap = jh.tap
    monkeypatch.setattr(
        jh, "tap", lambda f, names: tap(f, dict(zip(names, [*names.values()][::-1], strict=True)))
    )
    with pytest.raises(AssertionError):
        scopes.check(0)


@pytest.mark.slow
def test_first_nan_agrees_with_sets_of_origins():
    assert {nans.check(seed) for seed in range(18)} == {"found", "healthy"}


@pytest.mark.parametrize("first", [0, 6])
@pytest.mark.slow
def test_state_and_handlers_agree_with_plain_python(first):
    assert [effects.Case(seed).check() for seed in range(first, first + 6)].count("right") >= 5


@pytest.mark.slow
def test_the_oracle_notices_a_repeated_key(monkeypatch):
    monkeypatch.setattr(jh.state, "next_key", lambda broadcast: jax.random.key(1))
    with pytest.raises(AssertionError, match="drawn twice"):
        [effects.Case(seed).check() for seed in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 12, 4))
def test_a_reap_that_stops_early_agrees_with_the_oracle(first):
    outcomes = [stops.check(seed) for seed in range(first, first + 4)]
    assert outcomes.count("right") >= 3, outcomes


@pytest.mark.slow
def test_a_reap_inside_its_jit_agrees_with_the_oracle():
    outcomes = [cases.outcome(cases.Case(seed, True, fused=True)) for seed in range(6)]
    assert outcomes.count("right") >= 5, outcomes


@pytest.mark.slow
def test_the_call_after_an_interrupt_is_right():
    assert [faults.check(seed, faults=4) for seed in range(4)].count("right") >= 3


@pytest.mark.slow
def test_the_oracle_notices_what_an_interrupt_leaves_set(monkeypatch):
    monkeypatch.setattr(Setting, "__exit__", lambda *_: None)
    with pytest.raises(AssertionError, match="left something set"):
        contextvars.Context().run(faults.check, 1)


@pytest.mark.parametrize("first", range(0, 48, 3))
@pytest.mark.slow
def test_densities_integrate_to_one_and_match_their_histograms(first):
    assert "right" in [densities.check(seed) for seed in range(first, first + 3)]


@pytest.mark.slow
def test_the_histogram_notices_a_missing_jacobian(monkeypatch):
    monkeypatch.setattr("jaxharvest._density.solving.elementwise._log_abs", lambda *_: 0.0)
    with pytest.raises(AssertionError, match="mass"):
        [densities.check(seed) for seed in range(12)]
