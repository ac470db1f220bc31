"""`crosslane generate`, and what the other commands make of a generator."""

import io
import json
import os
import pty
import re
import shutil
import signal
from contextlib import suppress

import pytest

import crosslane
from crosslane.cli.generate import _write
from tests.tiny_decoders import save_decoder

HERE = ["--device", "reference"]
FEW = [*HERE, "--max-tokens", "12"]
CHAT = [{"role": "system", "content": "yes"}, {"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def model(folder):
    with crosslane.load(folder, "reference") as model:
        yield model


def line(generation):
    return generation.text.removesuffix("\n") + "\n"


def schema_file(folder, schema, encoding="utf-8"):
    (folder / "schema.json").write_text(json.dumps(schema), encoding)
    return ["--json-schema", folder / "schema.json"]


@pytest.mark.parametrize(
    ("flags", "prompt"), [([], CHAT[1:]), (["--system", "yes"], CHAT), (["--raw"], "the cat")]
)
def test_it_chats_unless_told_not_to(cli, folder, model, flags, prompt):
    outcome, due = (
        cli("generate", folder, "--prompt", "the cat", *flags, *FEW),
        model.generate(prompt, 12),
    )
    assert (outcome.status, outcome.out) == (0, line(due))
    assert re.fullmatch(
        rf"Generated 12 tokens from a prompt of {due.prompt_tokens} on reference in fp32 "
        r"\(.* to the first.*\); cut off by --max-tokens\.\n",
        outcome.err,
    )


def test_a_model_with_no_template_goes_on_from_the_prompt(cli, folder, model):
    (shutil.copytree(folder, folder.parent / "base") / "chat_template.jinja").unlink()
    command = ["generate", folder.parent / "base", "--prompt", "the cat", *FEW]
    assert cli(*command).out == line(model.generate("the cat", 12))
    assert "no chat template" in cli(*command, "--system", "yes").refusal


def test_the_sampling_flags_are_those_of_python(cli, folder, model):
    options = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "seed": 3, "repetition_penalty": 1.4}
    options |= {"presence_penalty": -1.5, "frequency_penalty": 0.3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ["generate", folder, "--raw", "--prompt", "the", *flags, *FEW]
    due = model.generate("the", 12, **options)
    assert cli(*command).out == line(due)
    stop = next(c for c in due.text[1:] if c.isalpha() and c != due.text[0])
    stopped = cli(*command, "--stop", "never", "--stop", stop)
    assert stopped.out == line(model.generate("the", 12, stop=stop, **options)) != line(due)
    assert "cut off" not in stopped.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_output_is_held_to_a_schema(cli, folder, tmp_path, encoding):
    flags = schema_file(tmp_path, {"enum": [{"pet": "猫"}]}, encoding)
    outcome = cli("generate", folder, "--prompt", "the", *flags, *HERE)
    assert json.loads(outcome.out) == {"pet": "猫"}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--quantize", "Q4_0", *HERE], {"device": "reference", "quantize": "q4_0"}),
        (["--device", "reference,cpu", "--shares", "1,1"], {"device": "reference"}),
        (["--gpu-layers", "1", *HERE], {"device": "reference"}),
    ],
)
def test_the_model_loads_as_the_flags_say(cli, folder, flags, options):
    usual = ["--raw", "--max-tokens", "12", "--precision", "fp32", "--threads", "1"]
    outcome = cli("generate", folder, "--prompt", "the cat", *usual, *flags)
    with crosslane.load(folder, **options) as model:
        assert outcome.out == line(model.generate("the cat", 12)), outcome.err
    assert ("and cpu in fp32" in outcome.err) == ("quantize" not in options)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "\udcff"], "--prompt is not valid UTF-8"),
        (["--raw", "--system", "x"], "leave one out"),
        (["--temperature", "nan"], "--temperature must be"),
        (["--max-tokens", "0"], "--max-tokens must be"),
        (["--stop", ""], "each stop"),
        (["--shares", "3:1"], "--shares must be"),
        (["--cache", "big"], "--cache must be"),
        (["--json-schema", "absent.json"], "cannot read absent.json"),
        (["--json-schema", "cut.json"], "cut.json is not valid JSON"),
        (["--json-schema", "null.json"], "must hold a JSON schema"),
        (["--json-schema", "/dev/zero"], "over 64 MiB"),
        (["--json-schema", "any.json", "--trace", "./any.json"], "any.json: it is the schema"),
    ],
)
def test_a_mistake_is_reported_before_the_model_loads(cli, tmp_path, flags, words):
    (tmp_path / "cut.json").write_text('{"type":')
    (tmp_path / "null.json").write_text("null")
    (tmp_path / "any.json").write_text("{}")
    assert words in cli("generate", "./no-model", "--prompt", "x", *flags).refusal


def test_what_the_model_cannot_take_is_refused(cli, folder, tmp_path):
    command = ["generate", folder, *HERE, "--prompt"]
    assert "context holds" in cli(*command, "z " * 3000, "--cache", "1MiB").refusal
    assert "uniqueItems" in cli(*command, "x", *schema_file(tmp_path, {"uniqueItems": 1})).refusal


@pytest.mark.parametrize(
    "command",
    [
        ["embed", "--text", "a"],
        ["embed", "--text", "a", "-o", "out.npy"],
        ["rerank", "--query", "a", "--text", "a"],
        ["classify", "--text", "a"],
        ["plan"],
    ],
)
def test_the_other_commands_refuse_a_generator(cli, folder, tmp_path, command):
    assert "generat" in cli(command[0], folder, *command[1:], *HERE).refusal.replace(
        str(folder), ""
    )
    assert not list(tmp_path.iterdir())


def test_an_encoder_cannot_generate(cli, tiny):
    assert "cannot generate" in cli("generate", tiny(), "--prompt", "a", *HERE).refusal


def test_an_encoder_can_be_quantized_but_not_on_a_server(cli, tiny):
    command = ["embed", tiny(), "--text", "the cat", "--quantize", "q4_0"]
    (vector,) = cli(*command, *HERE).column("embedding")
    with crosslane.load(tiny(), "reference", quantize="q4_0") as model:
        assert vector == pytest.approx(model.embed(["the cat"])[0], abs=1e-6)
    assert vector != pytest.approx(cli(*command[:4], *HERE).column("embedding")[0], abs=1e-4)
    assert "--quantize cannot be used with --server" in cli(*command, "--server", "none").refusal


def test_the_prompt_can_be_piped_in(start, folder, model):
    out, err = start("generate", folder, "--raw", *FEW).communicate("\ufeffé\ncat\r\n".encode())
    assert out.decode() == line(model.generate("é\ncat", 12)), err


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGINT])
def test_it_streams_and_ends_quietly_when_cut_short(start, folder, tmp_path, number):
    endless = schema_file(tmp_path, {"type": "array", "items": {"const": 1}, "minItems": 4000})
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = ["generate", folder, "--prompt", "a", "--max-tokens", "8000", *endless, *HERE]
    process = start(*command, setup=heed)
    assert process.stdout.read(1) == b"["
    if number == signal.SIGPIPE:
        process.stdout.close()
    else:
        process.send_signal(number)
    assert process.wait() == 128 + number
    assert process.stderr.read() == b""


def test_only_a_terminal_has_control_characters_spelled_out():
    text = "a\x1b[2J\x9b1m\r\x07\t👩\u200d💻\u00a0\nb"
    pieces = [crosslane.Generation(text, [1], "stop", 1)]
    _write(pieces, pipe := io.BytesIO())
    assert pipe.getvalue().decode() == f"{text}\n"
    ours, theirs = pty.openpty()
    with os.fdopen(theirs, "wb") as terminal:
        _write(pieces, terminal)
    shown = b""
    with os.fdopen(ours, "rb", 0) as screen, suppress(OSError):  # the other end has closed
        while chunk := screen.read(4096):
            shown += chunk
    assert shown.decode() == "a\\x1b[2J\\x9b1m\\x07\t👩\u200d💻\u00a0\r\nb\r\n"
