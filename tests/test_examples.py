"""Runs the examples, the benchmarks' hand-written baselines and the notebooks. Downloads GPT-2."""

import importlib
import pathlib
import re
import subprocess
import sys

import experts
import gpt2
import harvest as benchmark
import huggingface_hub
import induction_heads
import jax
import mixture_of_experts as moe
import notebook_runs
import numpy as np
import pytest
import sweeps
from helpers import compilations, normal, same

import jaxharvest as jh

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]


def run(script, *flags):
    command = [sys.executable, str(ROOT / "examples" / script), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_lists_reads_ablates_and_inverts(tmp_path):
    out = run("demo.py", f"--picture={tmp_path / 'demo.png'}")
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"residual +append +float32\[4,400,32\]", out)
    after, without = np.array(re.findall(r"^ +\d +(\d+)% +(\d+)%$", out, re.M), int).T
    assert after[0] < after[-1] == 100
    assert without.min() < 90
    errors = [float(x) for x in re.findall(r"to within (\S+)", out)]
    assert len(errors) == 2
    assert max(errors) < 1e-4
    assert re.search(r"`integer_pow` at .*demo.py:\d+ is not injective", out)


def test_the_flow_learns_a_density(tmp_path):
    out = run("realnvp.py", "--updates=500", f"--plot={tmp_path / 'flow.png'}")
    first, last, mass = map(float, re.findall(r"(?:from|to) (\d+\.\d+)", out))
    assert last < first - 1
    assert abs(mass - 1) < 0.01
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")


def test_a_reversible_transformer_learns_in_constant_memory(tmp_path):
    out = run("reversible_transformer.py", "--depth=4", f"--memory_plot={tmp_path / 'memory.png'}")
    losses = [float(x) for x in re.findall(r"loss (\S+)", out)]
    assert losses[-1] < losses[0] / 4
    plain, checkpointed, ours = np.array(re.findall(r": (\S+) \S+ (\S+) MiB", out), float)
    assert ours[1] <= 1.05 * ours[0] < checkpointed[1] / 10 < plain[1] / 10
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_nuts_recovers_the_exact_posterior():
    sampled, exact = np.array(re.findall(r"-?\d+\.\d+", run("nuts.py")), float).reshape(2, 4)
    # The standard error is about 0.005.
    np.testing.assert_allclose(sampled, exact, 0, 0.02)


def test_the_induction_heads_of_gpt2():
    out = run("induction_heads.py")
    assert set(re.findall(r"^(\d+\.\d+) ", out, re.M)) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    clean, ablated, *chance = map(float, re.findall(r"\d+\.\d+", out[out.index("Loss on") :]))
    assert 0.1 < clean < 0.5
    assert 4 < ablated < 5
    assert np.median(chance) < 1
    assert max(chance) < ablated


def test_a_logit_lens_on_gpt2():
    params, tokenizer = gpt2.load()
    tokens = np.array([tokenizer.encode("One, two, three, four,").ids])
    _, head = jh.cut(gpt2.forward, "residual", step=-1)(params, tokens)
    assert {*map(id, jax.tree.leaves(head))} == {id(params["tokens"]), *map(id, params["ln_f"])}

    streams = jax.jit(jh.reap(gpt2.forward, allowlist="residual"))(params, tokens)["residual"]
    lens, last = jax.vmap(head)(streams)[:, 0, -1], np.asarray(streams[:, 0, -1], float)
    gain, bias = params["ln_f"]
    normal = (last - last.mean(1, keepdims=True)) / np.sqrt(last.var(1, keepdims=True) + 1e-5)
    same(lens, (gain * normal + bias) @ params["tokens"].T, 1e-3)
    first, *_, final = (tokenizer.decode([int(token)]) for token in lens.argmax(-1))
    assert first != final == " five"


def test_gpt2_from_a_folder_with_one_program_for_every_head(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        with pytest.raises(FileNotFoundError, match=name):
            gpt2.load(tmp_path)
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download("openai-community/gpt2", name))
    params, tokenizer = gpt2.load(str(tmp_path))
    prompt = tokenizer.encode("One, two, three, four,").ids
    assert tokenizer.decode([int(gpt2.forward(params, [prompt])[0, -1].argmax())]) == " five"

    tokens = induction_heads.repeated_tokens(tokenizer, np.random.default_rng(0))[:1]
    first = induction_heads.loss_without(params, tokens, 0, 0)
    with compilations() as events:
        planted = induction_heads.loss_without(params, tokens, 5, 1)
    assert not events
    # Zeroing a head's output is zeroing its rows of the matrix that follows.
    matrix, bias = params["layers"]["attn.c_proj"]
    params["layers"]["attn.c_proj"] = matrix.at[5, 64:128].set(0), bias
    same(planted, jax.jit(induction_heads.repeat_loss)(params, tokens), rtol=1e-4)
    assert planted != first


def test_hugging_faces_gpt2_agrees_with_ours():
    """One test, so that the two models are loaded once."""
    tapping = importlib.import_module("tapping")
    model, params = tapping.load()
    ours, tokenizer = gpt2.load()

    # The induction heads. Each block has one einsum that gives its heads' outputs.
    tokens = induction_heads.repeated_tokens(tokenizer, np.random.default_rng(0))
    layers, heads = np.array([5, 6, 7, 5, 7]), np.array([5, 9, 10, 1, 2])
    f = jh.plant(jh.tap(model, {"heads": "**/attn/*hqk,*->*"}))
    logits = jax.jit(f)(
        {"heads": jh.at[layers, :, :, heads].set(0.0)}, tokens, params=params
    ).logits
    half = induction_heads.LENGTH + 1
    losses = -np.take_along_axis(
        jax.nn.log_softmax(logits[:, half:-1]), tokens[:, half + 1 :, None], 2
    )
    same(losses.mean(), induction_heads.loss_without(ours, tokens, layers, heads), rtol=1e-4)
    assert 4 < losses.mean() < 5

    # Steered generation, against one pass of our model, which has no cache. `generate` runs each
    # block to set up its cache, on the prompt, and in a loop.
    def generate(params, ids):
        options = dict(max_new_tokens=16, pad_token_id=model.config.eos_token_id)
        return model.generate(ids, params=params, **options).sequences[0]

    ids, vector = (
        np.array([tokenizer.encode("Yesterday I went out, and I saw").ids]),
        2 * normal(768),
    )
    plants = {"resid/1": jh.at[6, :, 1:].add(vector), "resid/2": jh.at[:, 6].add(vector)}
    f = jh.tap(generate, tapping.BLOCKS, split=True)
    steered = jax.jit(jh.harvest(f, blocklist="resid/0", capacity={"resid/2": 15}))
    tokens, reaps = steered(plants, params, ids)
    residuals = np.concatenate(
        [reaps["resid/1"][None, :, 0, -1], reaps["resid/2"].values[:, :, 0, 0]]
    )
    run = jax.jit(jh.harvest(gpt2.forward, allowlist="residual"))
    logits, reaps = run({"residual": jh.at[6, :, 1:].add(vector)}, ours, tokens[None, :-1])
    new = slice(ids.size - 1, None)
    same(tokens[ids.size :], logits[0, new].argmax(-1))
    same(residuals, reaps["residual"][:, 0, new].swapaxes(0, 1), rtol=1e-3)

    # The benchmark compares like with like.
    pair = (tapping.tapped, tapping.own_hidden_states)
    same(*(jax.jit(f, static_argnums=0)(model, params, ids) for f in pair))


def test_a_sparse_autoencoder_recovers_much_of_the_loss(tmp_path):
    small = ["--block=1", "--batches=4", "--features=512", "--train_steps=200"]
    out = run("sparse_autoencoder.py", *small, f"--store={tmp_path}")
    explained, clean, spliced, ablated = map(float, re.findall(r": (\d+\.\d+)$", out, re.M))
    assert explained > 0.5
    assert clean < spliced < (clean + ablated) / 2
    assert len(re.findall(r"^feature +\d+: .*\[.+\]", out, re.M)) == 8
    assert jh.load(tmp_path)[3]["residual"].shape == (16, 64, 768)


def test_grad_cam_finds_each_shape(tmp_path):
    out = run("grad_cam.py", f"--heatmaps={tmp_path / 'maps.png'}")
    assert [int(hits) > 90 for hits in re.findall(r"(\d+)%", out)] == [True, True]
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


def test_the_iterates_of_bfgs_descend_to_its_solution(tmp_path):
    example = importlib.import_module("solver_iterates")
    solution, buffer = example.solve_with_iterates(np.float32(example.START))
    points = buffer.values[: buffer.count]
    same((buffer.count, points[-1]), (solution.stats["num_steps"], solution.value))
    assert np.all(np.diff(example.rosenbrock(points.T)) <= 0)
    assert "the solution is [1. 1.]" in run("solver_iterates.py", f"--path={tmp_path / 'path.png'}")
    assert (tmp_path / "path.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From Haiku's use of JAX.
def test_the_world_model_learns_and_matches_one_threaded_by_hand(monkeypatch):
    model, threaded = map(importlib.import_module, ("world_model", "threaded"))
    errors, _ = model.train({}, 0, 150)
    assert errors[-5:].mean() < 0.1 * errors[0]
    monkeypatch.setattr(model, "DROPOUT", 0.0)  # The two draw other keys.
    args = threaded.arguments()
    ours = jax.jit(jh.state.pure(model.train_step))(*args)
    same(ours, jax.jit(lambda *args: threaded.step_by_hand(*args, rate=0.0))(*args), 1e-4)


def test_the_mixture_of_experts_learns():
    losses = [float(x) for x in re.findall(r"loss (\S+)", run("mixture_of_experts.py"))]
    assert losses[-1] < 0.8 * losses[0]


def test_the_mixture_of_experts_matches_a_hand_written_one():
    def train(step):
        params, step = moe.init(jax.random.key(0)), jax.jit(step)
        for i in range(3):
            params, *metrics = jax.block_until_ready(
                step(params, moe.make_batch(jax.random.key(i)))
            )
        return params, tuple(metrics)

    same(train(moe.train_step), train(experts.train_step_by_hand), rtol=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_logged_norms_match_those_by_hand(is_scanned, with_gradients):
    monitoring = importlib.import_module("monitoring")
    stacked = [normal(12, *shape) / 4 for shape in [(4, 12), (4, 4), (4, 16), (16, 4)]]
    params = stacked if is_scanned else list(zip(*stacked, strict=True))
    steps = monitoring.steps(jax.lax.scan if is_scanned else monitoring.unrolled, with_gradients)
    (*ours, norms), (*theirs, own, more) = (jax.jit(f)(params, normal(1, 3, 4)) for f in steps[:2])
    own = own if is_scanned else jax.tree.map(lambda *xs: np.stack(xs), *own)
    same(jax.tree.leaves(ours)[-1], jax.tree.leaves(theirs)[-1], 1e-5)
    same(tuple(jax.tree.leaves(norms)), tuple(jax.tree.leaves((own, more))), 1e-4)


def test_the_benchmarks_compare_like_with_like():
    ws, x, b = normal(6, 2, 8, 8) / 8, normal(2, 8), benchmark
    same(jh.call_and_reap(b.unrolled)(ws, x), b.unrolled_by_hand(ws, x))
    same(jh.call_and_reap(b.scanned)(ws, x), b.scanned_by_hand(ws, x))
    same(jh.reap(b.scanned, select={"h": jh.at[5]})(ws, x)["h"], b.selected_by_hand(ws, x, 5)[1])
    same(jh.plant(b.scanned)({"h": jh.at[2, :, 7].set(0.0)}, ws, x), b.ablated_by_hand(ws, x, 2))
    same(jh.reap(b.nested)(3, x)["h"], b.nested_by_hand(3, x)[1])
    same(b.by_flax(b.Unrolled())(ws, x), b.unrolled_by_hand(ws, x))
    same(b.by_flax(b.Scanned())(ws, x), b.scanned_by_hand(ws, x))
    same(b.by_flax(b.Nested())(3, x)[1]["h"], b.nested_by_hand(3, x)[1])
    swept = jh.sweep(sweeps.metric, "h", axes=(0, 1), batch_size=5)
    same(swept(ws, x), sweeps.slices_by_hand(ws, x, 5), 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From distrax's use of JAX.
@pytest.mark.parametrize("name", ["masked", "split"])
def test_inverses_match_those_of_distrax(name):
    flows = importlib.import_module("flows")
    f = getattr(flows, name)
    y, params = flows.arguments(f, hidden=8, batch=3)
    ours, theirs = (jax.jit(inverse)(y, params) for inverse in flows.inverses(f))
    same(ours, theirs, 1e-5)
    # Its forward function is one more program to invert.
    forward = flows.distrax_flow(f, params).forward
    same(jax.jit(jh.inverse_and_ildj(forward, event_ndims=1))(y), theirs, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tarflow", "by_elements", "by_sweeps", "by_python_sweeps"])
def test_autoregressive_training_steps_match_those_by_hand(name):
    flows = importlib.import_module("autoregressive")
    if name == "tarflow":
        *densities, params, batch = flows.tarflow_case(6, width=8, channels=2, layers=1, batch=3)
    else:
        *densities, params, batch = flows.maf_case(getattr(flows, name), 6, width=8, batch=3)
    same(*(flows.training_step(f)(params, batch) for f in densities), 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_loops_match_those_of_flowjax():
    loops = importlib.import_module("loops")
    flow, y = loops.autoregressive_flow(size=5), normal(3, 5)
    same(*(loops.eqx.filter_jit(inverse)(flow, y) for inverse in loops.inverses()), 1e-5)
    for bijection in loops.searched().values():
        ours, theirs = loops.inverses()
        same(ours(bijection, y[0]), theirs(loops.numerical(bijection), y[0]), 1e-4)


@pytest.mark.parametrize("path", notebook_runs.paths(with_torch=False), ids=lambda p: p.name)
def test_notebooks_run_and_plot(path):
    text = notebook_runs.printed(path)
    if path.stem == "circuit":
        assert "most negative: 9.9 9.6\nmost positive: 10.7 11.10" in text
        assert set(re.findall("10.0: (.*)", text)[0].split()) == {"7.3", "7.9", "8.6", "8.10"}
        pairs = np.array(re.findall(r"-> .* ([+-]\S+) +([+-]\S+)", text), float)
        assert pairs.shape == (8, 2)
        assert (abs(np.log(pairs[:, 0] / pairs[:, 1])) < 1).all()
    if path.stem == "schools":
        ours, theirs = np.array(re.findall(r"mu (\S+) tau (\S+)", text)[:2], float)
        same(ours, [4.4, 3.6], 0.1)  # The known posterior means.
        same(ours, theirs, 0.1)
    if path.stem == "patching":
        rankings = re.findall(r"strongest: (.*)  most negative: (.*)", text)
        assert [{"8.6", "9.9"} < set(strongest.split()) for strongest, _ in rankings] == [True] * 2
        assert [negative for _, negative in rankings] == ["10.7 11.10"] * 2
