"""The examples in the docs that need PyTorch."""

import doctest

import jax.numpy as jnp
import pytest
from pages import TORCH_PAGES, check_examples

import jaxharvest as jh

pytestmark = pytest.mark.unoptimised


@pytest.mark.parametrize("page", TORCH_PAGES, ids=lambda page: page.name)
def test_code_prints_what_the_page_says(page):
    check_examples(page)


def test_the_docstring():
    (test,) = doctest.DocTestFinder().find(jh.interop.from_torch, globs=dict(jh=jh, jnp=jnp))
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed
