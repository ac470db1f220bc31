"""From the command line and the environment to the server's settings. No server is started."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_token
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from crosslane.cli.serve import tei, values
from crosslane.engine import loading
from crosslane.errors import InputError
from crosslane.preemption import gates
from crosslane.server.settings import Limits, Settings, Source

PLAIN = Settings((Source("m", "m"),))
quickly = settings(
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def attempt(cli, monkeypatch):
    """`attempt(*arguments, **variables)` has the `settings` that the server would have got."""

    def attempt(*arguments, **variables):
        served = []
        with monkeypatch.context() as patch:
            patch.setitem(
                sys.modules, "crosslane.server.running", SimpleNamespace(serve=served.append)
            )
            for name in tei._VARIABLES:
                patch.delenv(name, raising=False)
            for name, value in variables.items():
                patch.setenv(name, value)
            outcome = cli("serve", *arguments)
        outcome.settings = served[0] if served else None
        return outcome

    return attempt


@pytest.fixture
def parse(attempt):
    def parse(*arguments, **variables):
        outcome = attempt(*arguments, **variables)
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.settings

    return parse


def quiet(parsed):
    return replace(parsed, notices=())


def test_the_defaults_are_those_of_the_settings(parse):
    assert parse("m") == PLAIN


def test_our_own_flags(parse):
    line = """a --name first b --name second --host ::1 -p 81 --api-key k --max-body 1.5KiB
        --cors-allow-origin https://A.example/ --cors-allow-origin http://localhost:5173
        --max-inputs 2 --max-requests 3 --max-queue 4 --offline-above 0 --no-auto-truncate
        --helpers 40 --stand-by 0 --drain 0.5 --no-log-requests --device cpu,reference
        --precision int8 --threads 6 --plan cpu"""
    assert parse(*line.split()) == Settings(
        sources=(Source("a", "first"), Source("b", "second")),
        host="::1",
        port=81,
        api_key="k",
        cors_origins=("https://a.example", "http://localhost:5173"),
        limits=Limits(body=1536, inputs=2, requests=3, queue=4, offline_above=0),
        auto_truncate=False,
        device="cpu,reference",
        precision="int8",
        threads=6,
        plan="cpu",
        helpers=40,
        stand_by=0,
        drain=0.5,
        log_requests=False,
    )


def test_the_flags_of_one_model(parse):
    parsed = parse("m", "--revision", "v2", "--pooling", "last-token", "--default-prompt", "q: ")
    assert parsed.sources == (Source("m", "m", "v2", "last-token", prompt="q: "),)
    assert parse("m", "--default-prompt-name", "query").sources[0].prompt_name == "query"


def test_the_flags_of_generators(parse, attempt):
    parsed = parse("m", "--quantize", "Q4_0", "--cache", "2MiB", "--gpu-layers", "0")
    assert parsed == replace(PLAIN, quantize="q4_0", cache=2**21, gpu_layers=0)
    assert parse("m", "--device", "cuda,cpu", "--shares", "3, .5").shares == (3, 0.5)
    for flags in ("--cache 5", "--gpu-layers -1", "--shares 1", "--shares 1,0 --device cuda,cpu"):
        assert flags.split()[0] in attempt("m", *flags.split()).refusal
    assert "in one way" in attempt("m", "--gpu-layers", "1", "--shares", "1").refusal


def test_the_flags_of_the_process(parse, monkeypatch):
    monkeypatch.setattr(loading, "_gpu_memory", None)
    monkeypatch.setattr(loading, "_reserve", None)
    monkeypatch.setattr(loading, "_resident", False)
    floor = gates._floor
    try:
        parse("m", "--gpu-memory", "2GiB", "--offline-floor", "0.3", "--reserve", "0.25")
        assert (loading._gpu_memory, gates._floor, loading._reserve) == (2 << 30, 0.3, 0.25)
        assert not loading._resident
        parse("m", "--reserve", "0.25", "--resident")
        assert loading._resident
    finally:
        gates.set_floor(floor)


def test_a_command_line_of_tei(parse):
    line = """--model-id o/m --served-model-name m --revision v2 --dtype float32 --pooling cls
        --hostname 0.0.0.0 --port 80 --api-key k --max-concurrent-requests 512 --json-output
        --max-client-batch-size 32 --payload-limit 2000000 --auto-truncate false
        --default-prompt-name query --tokenization-workers 1 --cors-allow-origin *"""
    assert parse(*line.split()) == Settings(
        sources=(Source("o/m", "m", "v2", "cls", prompt_name="query"),),
        host="0.0.0.0",
        port=80,
        api_key="k",
        cors_origins=("*",),
        limits=Limits(body=2_000_000, inputs=32, requests=512),
        auto_truncate=False,
        precision="fp32",
        helpers=1,
    )


@pytest.mark.parametrize(
    ("line", "truncates"),
    [
        ("--no-auto-truncate --auto-truncate m", True),
        ("--no-auto-truncate --auto-truncate true m", True),
        ("--auto-truncate false m", False),
        ("m --auto-truncate=False", False),
        ("m --auto-truncate --no-auto-truncate --auto-truncate", True),
    ],
)
def test_auto_truncate_may_have_a_value(parse, line, truncates):
    assert parse(*line.split()) == replace(PLAIN, auto_truncate=truncates)


@pytest.mark.parametrize("port", [["-p", "81"], ["-p81"], ["-p=81"], ["--port=81"]])
def test_each_spelling_of_the_port_beats_its_variable(parse, port):
    assert parse("m", *port, PORT="tcp://10.0.0.1:80") == replace(PLAIN, port=81)


def test_a_flag_beats_the_variable_of_its_rival(parse):
    assert parse("m", MODEL_ID="other") == PLAIN
    assert not parse("m", "--no-auto-truncate", AUTO_TRUNCATE="perhaps").auto_truncate
    parsed = parse("m", "--default-prompt-name", "query", DEFAULT_PROMPT="q: ")
    assert parsed.sources == (Source("m", "m", prompt_name="query"),)


def test_our_variable_for_the_key_beats_that_of_tei(parse):
    assert parse("m", API_KEY="theirs").api_key == "theirs"
    assert parse("m", API_KEY="", CROSSLANE_API_KEY="ours") == replace(PLAIN, api_key="ours")
    assert parse("m", "--api-key", "flag", CROSSLANE_API_KEY="ours").api_key == "flag"


@pytest.mark.parametrize("name", ["3f2a9c1d7e55", "web-0.internal", "localhost", "0", "10.1", ""])
def test_a_machines_name_in_hostname_is_not_bound(parse, name):
    assert parse("m", HOSTNAME=name) == PLAIN


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "10.1.2.3"])
def test_an_address_in_hostname_is_bound(parse, address):
    assert parse("m", HOSTNAME=address).host == address


def test_variables_are_named_in_the_log_but_not_quoted(parse):
    (notice,) = parse("m", REVISION="abc123", API_KEY="secret", POOLING="").notices
    assert notice.endswith(": REVISION, API_KEY")


def test_what_has_no_effect_is_noted(parse):
    line = """--max-batch-tokens 16384 --max-batch-requests 8 --otlp-endpoint http://collector
        --otlp-service-name tei --uds-path /tmp/tei --disable-spans m"""
    parsed = parse(*line.split(), PROMETHEUS_PORT="tcp://10.0.0.1:9090")
    assert quiet(parsed) == PLAIN
    named = [notice.partition(" has no effect")[0] for notice in parsed.notices]
    assert named == ["PROMETHEUS_PORT", *re.findall(r"--\S+", line)]


def test_float16_does_not_need_a_gpu(parse):
    parsed = parse("m", "--precision", "int8", "--dtype", "float16")
    assert parsed.precision == "auto"
    assert "float16" in parsed.notices[0]


@pytest.mark.parametrize(("cores", "helpers"), [(3, 3), (128, 8)])
def test_tokenization_workers_are_capped(parse, monkeypatch, cores, helpers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    parsed = parse("m", "--tokenization-workers", 64)
    assert parsed.helpers == helpers
    assert f"cut to {helpers}" in parsed.notices[0]


def test_the_hubs_flags_reach_its_client(parse, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "before")
    for name in ("HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "before")
    assert parse("m", "--hf-token", "hf_made_up", "--huggingface-hub-cache", "data") == PLAIN
    assert (get_token(), constants.HF_HUB_CACHE) == ("hf_made_up", str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "no model was given"),
        (["a", "a"], {}, "2 models are called 'a'"),
        (["a", "b", "--name", "x", "--name", "x"], {}, "2 models are called 'x'"),
        (["a", "b", "--name", "x"], {}, "--name gave 1 name for 2 models"),
        (["a", "b"], {"SERVED_MODEL_NAME": "x"}, "SERVED_MODEL_NAME gave 1 name"),
        (["m", "--name", ""], {}, "--name is empty"),
        (["m", "--name", "\udcff"], {}, "--name is not valid UTF-8"),
        (["a", "b", "--revision", "v"], {}, "--revision is for one model"),
        (["a", "b", "--pooling", "cls"], {}, "--pooling is for one model"),
        (["a", "b", "--default-prompt", ""], {}, "--default-prompt is for one model"),
        (["a", "b"], {"DEFAULT_PROMPT_NAME": "q"}, "DEFAULT_PROMPT_NAME is for one model"),
        (["m", "--default-prompt", "q", "--default-prompt-name", "q"], {}, "both --default"),
        (["m", "--pooling", "splade"], {}, "no sparse embeddings"),
        (["m"], {"POOLING": "max"}, "POOLING must be cls, mean or last-token"),
        (["m", "--dense-path", "2_Dense"], {}, "--dense-path is not supported"),
        (["m"], {"DENSE_PATH": "2_Dense"}, "DENSE_PATH is not supported"),
        (["m", "--api-key", ""], {}, "--api-key is empty"),
        (["m"], {"CROSSLANE_API_KEY": "", "API_KEY": "secret"}, "CROSSLANE_API_KEY is empty"),
        (["m"], {"API_KEY": ""}, "API_KEY is empty"),
        (["m"], {"API_KEY": "secret\n"}, "API_KEY has a line break"),
        (["m", "--host", ""], {}, "--host is empty"),
        (["m"], {"PORT": "tcp://10.0.0.1:80"}, "PORT is 'tcp://10.0.0.1:80', a URL"),
        (["m", "-p", "65536"], {}, "--port must be a whole number from 0 to 65,535"),
        (["m", "--port"], {}, "--port needs a value"),
        (["m", "--payload-limit", "0"], {}, "--payload-limit must be a size"),
        (["m"], {"MAX_CLIENT_BATCH_SIZE": "many"}, "MAX_CLIENT_BATCH_SIZE must be a whole"),
        (["m"], {"TOKENIZATION_WORKERS": "0"}, "TOKENIZATION_WORKERS must be a whole"),
        (["m"], {"AUTO_TRUNCATE": "perhaps"}, "AUTO_TRUNCATE must be true or false"),
        (["m"], {"DTYPE": "int4"}, "DTYPE must be float16"),
        (["m", "--drain", "nan"], {}, "--drain must be a number of seconds"),
        (["m", "--cors-allow-origin", "example.com"], {}, "--cors-allow-origin must be * or"),
        (["m", "--gpu-memory", "lots"], {}, "--gpu-memory must be a size"),
        (["m", "--offline-floor", "0"], {}, "--offline-floor must be a number from 0.01"),
        (["m", "--reserve", "0.9"], {}, "--reserve must be a number from 0.01 to 0.5"),
        (["m", "--resident"], {}, "--resident runs on reserved SMs; add --reserve"),
    ],
)
def test_a_mistake_is_named(attempt, arguments, variables, message):
    outcome = attempt(*arguments, **variables)
    assert message in outcome.refusal
    assert "secret" not in outcome.refusal
    assert outcome.settings is None


def test_a_misspelt_flag_is_not_ignored(attempt):
    outcome = attempt("--model-id", "m", "--apikey", "secret")
    assert (outcome.status, outcome.settings) == (2, None)
    assert "--apikey" in outcome.err


def test_help_has_our_flags_and_the_manual_has_all(attempt):
    options, _, epilog = attempt("--help", DTYPE="int4").out.partition("--help")
    assert "text-embeddings-inference" in epilog
    ours = set(re.findall(r"--[a-z-]*[a-z]", options))
    assert "--max-body" in ours
    assert not ours & {*tei._RENAMED, *tei._NO_EFFECT}
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    assert (ours | tei._VALUED | {*tei._NO_EFFECT}) - set(re.findall(r"--[a-z-]+", manual)) == set()


def test_help_does_not_import_the_server(start):
    setup = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules = set(start("serve", "--help", setup=setup).communicate()[1].decode().split())
    assert "crosslane.cli.serve" in modules
    assert not modules & {"crosslane.server.running", "starlette", "uvicorn"}


UNITS = {"": 1, "B": 1, "kB": 10**3, "M": 10**6, "GB": 10**9, "KiB": 2**10, "Mi": 2**20}


@seed(5)
@quickly
@given(
    st.integers(0, 4000),
    st.sampled_from(list(UNITS)),
    st.sampled_from(["", " "]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_a_size_is_its_number_times_its_unit(quarters, unit, space, case):
    text = case(f"{quarters / 4:g}{space}{unit}")
    assert values.size("--size", text, least=0) == quarters * UNITS[unit] // 4


odd_text = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8),
    st.text("0123456789.-+e_ kKiB\u0663\u212a\u00b2\x1c", max_size=6),
    st.sampled_from(["9" * 5000, "\x1c5", "--", "--help", "-p", "--hostname", "a=b", "true"]),
)


@seed(5)
@settings(quickly, max_examples=400)
@given(odd_text)
def test_any_text_is_a_number_in_range_or_an_error(text):
    for read in (lambda *both: values.size(*both, 0), values.whole, values.port, values.seconds):
        try:
            outcome = read("ORIGIN", text)
        except InputError as error:
            outcome = str(error)
        assert outcome.startswith("ORIGIN") if isinstance(outcome, str) else 0 <= outcome <= 2**40


counts = st.integers(1, 60_000).map(str)
# TEI's flag: our flag, its values, and where a value ends up.
ALIASES = {
    "--hostname": ("--host", st.ip_addresses().map(str), lambda parsed: parsed.host),
    "--port": ("--port", counts, lambda parsed: parsed.port),
    "--payload-limit": ("--max-body", counts, lambda parsed: parsed.limits.body),
    "--max-client-batch-size": ("--max-inputs", counts, lambda parsed: parsed.limits.inputs),
    "--max-concurrent-requests": ("--max-requests", counts, lambda parsed: parsed.limits.requests),
    "--default-prompt": (
        "--default-prompt",
        odd_text.filter(bool),
        lambda parsed: parsed.sources[0].prompt,
    ),
}


@seed(5)
@quickly
@given(st.data())
def test_the_last_flag_wins_by_either_name_and_then_the_variable(parse, data):
    aliases = st.sampled_from(list(ALIASES))
    expected, variables, groups = {}, {}, []
    for alias in data.draw(st.lists(aliases, min_size=1, unique=True)):
        name = alias[2:].upper().replace("-", "_")
        expected[alias] = variables[name] = data.draw(ALIASES[alias][1])
    for alias in data.draw(st.lists(aliases, max_size=8)):
        ours, texts, _ = ALIASES[alias]
        flag, expected[alias] = data.draw(st.sampled_from([alias, ours])), data.draw(texts)
        words = [flag, expected[alias]]
        groups.append(data.draw(st.sampled_from([words, ["=".join(words)]])))
    model = data.draw(st.sampled_from([["m"], ["--model-id", "m"], ["--model-id=m"]]))
    groups.insert(data.draw(st.integers(0, len(groups))), model)

    parsed = parse(*(word for group in groups for word in group), **variables)
    assert {alias: str(ALIASES[alias][2](parsed)) for alias in expected} == expected
    assert [source.location for source in parsed.sources] == ["m"]
