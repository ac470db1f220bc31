"""Where a decoder's layers go, and how large its cache is. NumPy stands in for a GPU."""

import pytest

import crosslane
from crosslane.backends import Backend, open_backends
from crosslane.backends.reference import ReferenceBackend
from crosslane.engine import loading
from crosslane.errors import DeviceError, InputError
from crosslane.program import PAGE_TOKENS, Attention
from tests.engine.decoding import load_endless, policy, prompt
from tests.engine.watching import BOTH
from tests.tiny_decoders import save_decoder

MIB = 2**20


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Each layer's page takes 16 KiB."""
    folder = tmp_path_factory.mktemp("deep")
    return save_decoder(folder, num_hidden_layers=4, max_position_embeddings=8192)


@pytest.fixture
def gpu(monkeypatch):
    """Offers it to "auto". `gpu(memory)` sets its size, of which each layer takes 100 MiB."""

    def with_gpu(device, *rest):
        return open_backends(BOTH if device == "auto" else device, *rest)

    def resize(memory):
        def spare_bytes(_backend, program):
            return memory - 100 * MIB * sum(isinstance(op, Attention) for op in program.ops)

        monkeypatch.setattr(ReferenceBackend, "spare_bytes", spare_bytes)

    monkeypatch.setattr(loading, "open_backends", with_gpu)
    return resize


def devices(model):
    return [lane.device for lane in model.status().lanes]


@pytest.mark.parametrize(
    ("memory", "wanted", "notice"),
    [
        (500, ["reference"], ""),
        (405, ["reference", "cpu"], "room for 3 of the model's 4 layers"),
        (150, ["reference", "cpu"], "room for 1 of the model's 4 layers"),
        (101, ["cpu"], "reference is left out: reference has no room for even one layer"),
    ],
)
def test_auto_puts_on_the_gpu_as_many_layers_as_fit(deep, gpu, caplog, memory, wanted, notice):
    gpu(memory * MIB)
    with load_endless(deep, "auto") as model, load_endless(deep) as whole:
        assert devices(model) == wanted
        assert model.generate("the cat", 5) == whole.generate("the cat", 5)
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


def test_a_device_that_cannot_generate_is_left_out_unless_it_was_named(
    deep, gpu, caplog, monkeypatch
):
    monkeypatch.setattr(ReferenceBackend, "compile_paged", Backend.compile_paged)
    with load_endless(deep, "auto") as model:
        assert devices(model) == ["cpu"]
    assert "reference is left out: reference cannot generate text" in caplog.text
    with pytest.raises(DeviceError, match="reference cannot generate text"):
        load_endless(deep, BOTH)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, ["reference"]),
        ({"gpu_layers": 0}, ["cpu"]),
        ({"gpu_layers": 99}, ["reference"]),
        ({"shares": [1000, 1]}, ["cpu"]),
        ({"shares": [1, 1000]}, ["reference"]),
    ],
    ids=str,
)
def test_a_model_that_is_not_split_is_on_one_device(decoder, options, wanted):
    assert devices(decoder(BOTH, **options)) == wanted


@pytest.mark.parametrize(
    ("spare", "pages"),
    [(4000, 1170), (128, 512), (20, 146), (2, 32)],
    ids=["roomy", "a quarter", "more, to be of use", "all that there is"],
)
def test_the_default_cache_follows_the_spare_memory(deep, gpu, spare, pages):
    gpu((400 + spare) * MIB)
    with load_endless(deep, "reference") as model:
        assert policy(model).pages.count == pages
        assert model.max_length == min((pages - pages // 8) * PAGE_TOKENS, 8192)


@pytest.mark.parametrize("priority", ["online", "offline"])
def test_max_length_is_what_the_cache_holds(deep, priority):
    with load_endless(deep, pages=16) as model:
        assert model.max_length == 14 * PAGE_TOKENS
        made = model.generate(prompt(model.max_length - 40), None, priority=priority)
        assert (len(made.token_ids), made.finish_reason) == (40, "length")
        with pytest.raises(InputError, match="context holds 448 tokens"):
            model.generate(prompt(449), priority=priority)


def test_a_cache_that_is_too_large_or_too_small_is_refused(deep, gpu, tmp_path):
    gpu(410 * MIB)
    with pytest.raises(DeviceError, match="choose a smaller cache"):
        load_endless(deep, "reference", cache="11MiB")
    with pytest.raises(InputError, match="too small for this model; give it 2MiB"):
        load_endless(save_decoder(tmp_path, num_hidden_layers=40), cache="1MiB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "q3"}, "quantize must be"),
        ({"quantize": ["q8_0"]}, "quantize must be"),
        ({"cache": "lots"}, "cache must be a size"),
        ({"gpu_layers": -1}, "gpu_layers must be a whole number"),
        ({"gpu_layers": 1}, "gpu_layers needs a GPU"),
        ({"gpu_layers": 1, "shares": [1]}, "split the model in one way"),
        ({"shares": [1, 1]}, "a number for each name in device"),
        ({"shares": [1], "device": "auto"}, "a number for each name in device"),
        ({"shares": [1, 1], "device": "cpu,cpu"}, "one device twice"),
        ({"shares": [1, float("nan")], "device": BOTH}, "each of shares must be a number"),
        ({"plan": "cpu"}, "it has no plan 'cpu'"),
    ],
    ids=str,
)
def test_a_bad_placement_is_refused(decoder, options, message):
    with pytest.raises(crosslane.CrosslaneError, match=message):
        decoder(**options)


@pytest.mark.parametrize("options", [{"cache": "1GB"}, {"gpu_layers": 0}, {"shares": [1]}], ids=str)
def test_an_encoder_refuses_what_is_for_generators(deploy, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} is for models that generate text"):
        deploy(**options)


def test_quantize_reaches_the_weights(decoder):
    exact, fine, coarse = (decoder(quantize=q).logprobs(prompt(60)) for q in (None, "q8_0", "q4_0"))
    assert 0 < abs(fine - exact).mean() < 0.05 < abs(coarse - exact).mean() < 0.5
