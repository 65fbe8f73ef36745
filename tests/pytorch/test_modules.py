"""What `from_torch` promises of any module: a pure function, and a module that is left alone."""

import concurrent.futures
import dataclasses
import gc
import subprocess
import sys
import types
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch_models import IDS, Calling, as_jax, close, floats, shared, tensors

import jaxharvest as jh
from jaxharvest.interop import from_torch

pytestmark = pytest.mark.unoptimised
X = floats(5, 3)


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 3))


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


def agrees(module, *args):
    apply, weights = from_torch(module)
    ours, theirs = jax.jit(apply)(weights, *args), module(*tensors(args))
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        close(*pair)
    return apply, weights


def state_of(module):
    attributes = [(type(m), *vars(m).items()) for m in module.modules()]
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return repr(attributes), flags, modes, torch.get_rng_state().tolist()


def test_the_module_and_pytorch_are_left_as_they_were_even_after_an_error():
    module = mlp(nn.BatchNorm1d(4), nn.Dropout())
    before = state_of(module)
    apply, weights = from_torch(module, updates=True)
    apply(weights, X, rng=jax.random.key(0))
    with pytest.raises(jh.HarvestError, match="random"):
        apply(weights, X)
    with pytest.raises(RuntimeError, match="reduction dim"):
        apply(weights, X.T)
    assert state_of(module) == before
    assert torch.backends.mha.get_fastpath_enabled()
    assert str(torch.accelerator.current_accelerator()) != "jax"


def test_the_callers_modes_have_no_effect():
    apply, weights = from_torch(module := mlp())
    (expected,) = torch.autograd.grad(module(x := tensors(X).requires_grad_()).sum(), x)
    with torch.inference_mode(), torch.autocast("cpu"):
        found = jax.grad(lambda x: apply(weights, x).sum())(X)
    close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_changes_to_the_module_reach_neither_the_weights_nor_the_function(dtype):
    module, x = mlp(nn.Dropout()).eval().to(dtype), tensors(X).to(dtype)
    expected = module(x)
    apply, weights = from_torch(module)
    for parameter in module.train().append(nn.Tanh()).parameters():
        parameter.data.zero_()
    close(apply(weights, x), expected, 0.02)


def test_del_frees_both_copies_without_the_garbage_collector():
    agrees(mlp(), X)  # PyTorch's first call imports modules, which leaves cycles of frames.
    gc.disable()
    try:
        apply, weights = from_torch(module := mlp())
        apply(weights, X)
        held = [*map(weakref.ref, (*module.parameters(), *weights.values()))]
        del module, weights
        assert [ref() is None for ref in held] == [True] * 8
    finally:
        gc.enable()


def test_the_function_holds_neither_the_module_nor_any_weights():
    apply, weights = from_torch(module := mlp(weight_norm(nn.Linear(4, 4)), nn.LSTM(4, 4))[:3])
    apply(weights, X[:1])
    held = [*map(weakref.ref, (module, *module.parameters(), *weights.values()))]
    del module, weights
    gc.collect()
    assert not any(ref() is not None for ref in held)


@pytest.mark.parametrize("name", ["llama", "wav2vec2"])
def test_pickles_are_small_and_work(name):
    model, x = shared(name), IDS if name == "llama" else floats(1, 32)
    model(tensors(x), output_hidden_states=True)  # This leaves hooks on it.
    apply, weights = from_torch(model)
    data = cloudpickle.dumps(jh.tap(apply, "lm_head"))
    assert model.lm_head.weight.detach().numpy().tobytes() not in data
    close(
        jax.jit(jh.reap(cloudpickle.loads(data)))(weights, x)["lm_head"], model(tensors(x)).logits
    )


def test_threads():
    apply, weights = from_torch(module := mlp(nn.Tanh()))

    def run(i):
        x = X[: i % 3 + 1]
        scaled = {**weights, "2.weight": i * weights["2.weight"]}
        found = jh.reap(jh.tap(apply))(scaled, x)["2"] - weights["2.bias"]
        close(found, i * (module(tensors(x)) - module[2].bias))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(1, 25)))


def test_the_core_does_not_import_torch():
    code = (
        "import sys, jaxharvest as jh; jh.add_scopes(jh.tap(abs)); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize("missing", ["torch", "torchax"])
def test_a_missing_library_gives_the_install_command(missing):
    code = (
        f"import sys, jaxharvest as jh; sys.modules['{missing}'] = None; jh.interop.from_torch(0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert f"needs {missing}. Run `pip install 'jaxharvest[torch]'`" in done.stderr


def test_paths_through_containers_and_of_shared_modules():
    def forward(self, x):
        for block in self.blocks:
            x = block["mlp"](x)
        return self.again(self.blocks[1]["mlp"][1].forward(x @ torch.ones(3, 4)))

    act = nn.Tanh()
    blocks = nn.ModuleList(nn.ModuleDict({"mlp": mlp(a)}) for a in (act, nn.Sigmoid()))
    apply, weights = agrees(Calling(forward, blocks=blocks, again=act), X)
    reaps = jh.reap(jh.tap(apply))(weights, X)
    assert set(reaps) == {f"blocks/{i}/mlp{end}" for i in (0, 1) for end in ("", "/0", "/1", "/2")}
    np.testing.assert_allclose(reaps["blocks/0/mlp/1"][1], apply(weights, X), rtol=1e-6)


def test_buffers_and_plain_attributes_are_weights():
    def forward(self, x):
        return self.hidden[0](x * self.scale + self.shifts[0] + self.table)

    module = Calling(forward, scale=torch.rand(3), shifts=[torch.rand(3)], hidden=[nn.Linear(3, 1)])
    module.register_buffer("table", torch.rand(3), persistent=False)
    _, weights = agrees(module, X)
    assert type(weights) is dict
    assert set(weights) == {"scale", "shifts.0", "table", "hidden.0.weight", "hidden.0.bias"}


def test_forward_hooks_apply_and_see_the_given_weights():
    module = mlp(nn.Tanh())
    module[0].register_forward_pre_hook(lambda _, args: args[0].flip(0))
    module[1].register_forward_hook(lambda _, args, out: out.add_(module[0].bias * torch.ones(4)))
    apply, weights = agrees(module, X)
    module[0].bias.data += 1
    close(apply({**weights, "0.bias": weights["0.bias"] + 1}, X), module(tensors(X)))


def test_a_tensor_that_a_hook_kept_is_refused():
    module, kept = mlp(), []
    module[0].register_forward_hook(lambda _, args, out: kept.append(out))
    agrees(module, X)
    with pytest.raises(jh.HarvestError, match=r"kept from a call.*jh\.reap"):
        kept[0].sum()


def test_arguments_and_numbered_runs_have_names():
    def forward(self, x):
        return self.act(self.inner(self.act(x), x + 1, mask=x > 0))

    inner = Calling(lambda _, x, y, mask: (x + y) * mask + y)
    apply, weights = from_torch(Calling(forward, inner=inner, act=nn.Tanh()))
    tapped = jh.tap(apply, ["inner:arg1", "inner:mask", "inner:add#0", "act#1:in"])
    reaps, x = jh.reap(tapped)(weights, X), tensors(X)
    close(reaps["inner:arg1"], x + 1)
    close(reaps["inner:mask"], x > 0)
    close(reaps["inner:add#0"], x.tanh() + x + 1)
    close(reaps["act#1:in"], inner(x.tanh(), x + 1, mask=x > 0))
    planted = jh.plant(tapped)({"inner:arg1": 2.0, "inner:mask": X < 0}, weights, X)
    close(planted, inner(x.tanh(), 2.0, mask=x < 0).tanh())


def test_a_padded_batch_in_pytorchs_encoder():
    encoder = nn.TransformerEncoder(encoder_layer(), 2).eval()
    module = Calling(lambda m, x, pad: m.encoder(x, src_key_padding_mask=pad), encoder=encoder)
    agrees(module, floats(2, 3, 4), np.arange(3) > np.array([[2], [1]]))


def test_layers_that_work_in_place_or_do_nothing_can_be_planted():
    def forward(self, x):
        h = self.first(x)
        self.relu(same := self.same(h))
        return h + same

    module = Calling(forward, first=nn.Linear(3, 3), same=nn.Identity(), relu=nn.ReLU(inplace=True))
    apply, weights = agrees(module, X)
    tapped = jh.tap(apply, ["first", "same", "relu", "relu:in"])
    close(jh.reap(tapped)(weights, X)["first"], module.first(tensors(X)))
    close(jh.plant(tapped)({"first": X}, weights, X), 2 * tensors(X).relu())
    with module.relu.register_forward_hook(lambda *_: tensors(X)):
        close(jh.plant(tapped)({"relu": X}, weights, X), module(tensors(X)))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.MultiheadAttention(4, 2), [(3, 2, 4), (5, 2, 4), (5, 2, 4)]),
        (lambda: nn.LSTM(3, 4, bidirectional=True, batch_first=True), [(2, 3, 3)]),
        (lambda: nn.LSTM(3, 4, 2, bias=False, bidirectional=True, proj_size=2), [(4, 3)]),
        (lambda: nn.GRU(3, 4, 2, dropout=0.5), [(3, 2, 3), (2, 2, 4)]),
        (lambda: nn.RNN(3, 4, nonlinearity="relu"), [(3, 2, 3)]),
        (lambda: nn.RNN(3, 4, batch_first=True), [(3, 2, 3)]),
        (lambda: nn.LSTMCell(3, 4), [(2, 3)]),
        (lambda: nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(4)), [(2, 3, 4)]),
        (lambda: weight_norm(nn.Conv1d(2, 3, 2)), [(2, 2, 4)]),
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)), [(2, 3)]),
        (lambda: nn.ConvTranspose1d(2, 3, 2, 3, 2, dilation=2), [(2, 4)]),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), [(1, 4, 3, 3)]),
        (lambda: nn.Conv1d(2, 2, 3, padding="same", padding_mode="reflect"), [(2, 2, 5)]),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)), [(2, 3)]),
        (lambda: nn.InstanceNorm1d(2, affine=True), [(2, 2, 5)]),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_pytorchs_own_layers(make, shapes):
    agrees(make().eval(), *(floats(*shape) for shape in shapes))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_a_loop_with_dropout_between_its_layers(kind):
    apply, weights = from_torch(module := kind(3, 4, 2, dropout=1.0, bidirectional=True))
    run = jax.jit(lambda x: apply(weights, x, rng=jax.random.key(0)))
    for pair in zip(*map(jax.tree.leaves, (run(X), module(tensors(X)))), strict=True):
        close(*pair)
    assert len(run.trace(X).jaxpr.eqns) == len(run.trace(floats(50, 3)).jaxpr.eqns)
    with pytest.raises(jh.HarvestError, match="draws random numbers"):
        apply(weights, X)


def test_the_older_weight_norm_follows_the_given_weights():
    with pytest.warns(FutureWarning, match="deprecated"):
        module = nn.utils.weight_norm(nn.Linear(3, 2))
    apply, weights = agrees(module, X)
    module.weight_g.data *= 2
    close(apply({**weights, "weight_g": 2 * weights["weight_g"]}, X), module(tensors(X)))


def test_lists_and_results_of_many_kinds():
    @dataclasses.dataclass
    class Result:
        top: tuple
        rest: dict
        name: str

    out = jax.jit(as_jax(lambda x: Result(x.max(1), {"x": [x], "none": None}, "a")))(X)
    assert (out.name, out.rest["none"], out.top.indices.tolist()) == ("a", None, [*X.argmax(1)])
    apply, weights = from_torch(module := mlp())
    close(apply(weights, X.tolist()), module(tensors(X)))
    assert as_jax(lambda x, shape: x.reshape(shape))(X, [3, 5]).shape == (3, 5)


def test_dropout_follows_its_key():
    apply, weights = from_torch(Calling(lambda m, x: (m.drop(x), m.drop(x)), drop=nn.Dropout(0.25)))
    run = jax.jit(lambda seed: jnp.stack(apply(weights, jnp.ones(4000), rng=jax.random.key(seed))))
    masks = np.concatenate([run(0), run(1)])
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose(masks.mean(1), 1, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.06)
    np.testing.assert_array_equal(run(0), masks[:2])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(1, 3),
        lambda x: x.normal_(2, 3),
        lambda x: x.exponential_(2),
        lambda x: torch.normal(x, 2.0) + torch.randn_like(x),
        lambda x: torch.bernoulli(x / 4) + torch.randint(2, 5, x.shape),
        lambda x: torch.multinomial(torch.tensor([1.0, 0, 3]).expand(len(x), 3), 1).float(),
        lambda x: nn.functional.scaled_dot_product_attention(*[x.view(-1, 2, 1)] * 3, None, 0.5),
    ],
)
def test_draws_have_pytorchs_distributions_and_need_a_key(draw):
    torch.manual_seed(0)
    ours, theirs = as_jax(draw)(jnp.ones(8000), rng=jax.random.key(0)), draw(torch.ones(8000))
    assert ours.shape == theirs.shape
    close(jnp.stack([ours.mean(), ours.std()]), torch.stack([theirs.mean(), theirs.std()]), 0.06)
    with pytest.raises(jh.HarvestError, match=r"draws random numbers.*rng=jax\.random\.key"):
        as_jax(draw)(jnp.ones(4))


def counting():
    def forward(self, x):
        self.total = self.total + x.sum()
        return x

    return Calling(forward, total=nn.Buffer(torch.ones(())))


@pytest.mark.parametrize("make", [lambda: mlp(nn.BatchNorm1d(4)), counting])
def test_updates_are_returned_or_refused(make):
    apply, weights = from_torch(module := make())
    with pytest.raises(
        jh.HarvestError, match=r"it updates '(1\.running_mean|total)'.*updates=True"
    ):
        apply(weights, X)
    out, new = jax.jit(from_torch(module, updates=True)[0])(weights, X)
    close(out, module(tensors(X)))
    for name, expected in module.state_dict().items():
        close(new[name], expected)


GLOBAL = torch.zeros(5, 3)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "Python needs the value.*torch.where"),
        (lambda x: x[x > 0], "a shape depends on it"),
        (lambda x: x.tolist(), "Python needs the value"),
        (lambda x: torch.geqrf(x), "no translation of `aten::geqrf`"),
        (lambda x: x.double() + 1, "float64.*jax_enable_x64"),
        (lambda x: x.long() * 2**40, "64 bits.*jax_enable_x64"),
        (lambda x: x[:, torch.tensor([3])], "out of range for a size of 3: 3"),
        (lambda x: GLOBAL.add_(x), "a tensor outside the module"),
        (lambda x: x.T.as_strided((2,), (1,)), "the memory behind a view"),
        (lambda x: torch.autograd.grad(x.sum(), x), "jax.grad"),
        (lambda x: torch.rand(2, generator=torch.Generator()), "torch.Generator"),
    ],
)
def test_refusals_name_the_module_and_the_line(f, message):
    apply, weights = from_torch(nn.Sequential(nn.Sequential(Calling(lambda _, x: f(x)))))
    place = rf"'0/0' of `Sequential` in JAX, at .*test_modules\.py:{f.__code__.co_firstlineno}: "
    with pytest.raises(jh.HarvestError, match=f"{place}.*{message}"):
        jax.jit(apply)(weights, X)


def test_python_may_read_constants_under_jit_and_anything_outside_it():
    close(
        jax.jit(as_jax(lambda x: x[torch.arange(5) % 2 == 0] * int(torch.ones(3).sum())))(X),
        3 * tensors(X)[::2],
    )
    close(as_jax(lambda x: x[x > 0] if x.max() > 0 else None)(X), tensors(X[X > 0]))


def test_64_bits():
    with pytest.raises(jh.HarvestError, match=r"'0\.weight' is torch\.float64.*module\.float"):
        from_torch(mlp().double())
    with pytest.raises(jh.HarvestError, match="integers that need 64 bits"):
        as_jax(torch.neg)(np.array([2**40]))
    with jax.enable_x64():
        apply, weights = from_torch(module := mlp(nn.GELU()).double())
        close(apply(weights, X.astype(float)), module(tensors(X).double()), 1e-12)
        assert as_jax(torch.neg)(np.array([2**40])).tolist() == [-(2**40)]


def with_backward_hook():
    (module := mlp())[0].register_full_backward_hook(print)
    return module


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jh.add_scopes(mlp()), "from_torch"),
        (lambda: jh.tap(mlp()), "from_torch"),
        (lambda: jh.tap(mlp().forward), "from_torch"),
        (lambda: from_torch(abs), "takes a `torch.nn.Module`"),
        (lambda: from_torch(mlp().forward), r"(?s)class Wrapper.*self\.model\.forward\("),
        (lambda: from_torch(nn.LazyLinear(2)), "'weight' has no values yet"),
        (lambda: from_torch(with_backward_hook()), "submodule '0' has a backward hook"),
        (lambda: from_torch(mlp())[0](X), "first argument must be the weights"),
        (lambda: from_torch(mlp())[0]({}, X), r"'0.weight' should have shape \(4, 3\)"),
        (lambda: as_jax(abs)(X, rng=0), "`rng` must be a key"),
        (lambda: as_jax(lambda x: types.SimpleNamespace(x=x))(X), "not a pytree"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(jh.HarvestError, match=message):
        call()
