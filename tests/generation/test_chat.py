"""Prompts: equal to Transformers' for ordinary messages, and safe for the rest."""

import pickle
import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from crosslane.checkpoints import open_checkpoint
from crosslane.engine.generation import templates
from crosslane.engine.generation.chat import Prompter
from crosslane.errors import CheckpointError, InputError
from tests.generation.dialects import KINDS, SPECIAL, dialect
from tests.tiny_decoders import CHAT_TEMPLATE, END, END_OF_TURN, START

TEMPLATES = {
    "llama-3 style": """{{- bos_token }}
{%- set today = strftime_now('%Y') if strftime_now is defined else 'never' %}
{%- if not tools is defined %}{% set tools = none %}{% endif %}
{%- if messages[0]['role'] == 'system' %}
    {%- set rules, messages = messages[0]['content'] | trim, messages[1:] %}
{%- endif %}
{{- '<|im_start|>system\\n\\nYear: ' + today + '\\n' ~ rules | default('') ~ '<|im_end|>' }}
{%- for turn in messages %}
    {%- if tools is not none or 'tool_calls' in turn %}{{ raise_exception('no') }}{% endif %}
    {{- '<|im_start|>' + turn['role'] + '\\n\\n' + turn['content'] | trim + '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n\\n' }}{% endif %}""",
    "mistral style": """{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{% set rules = messages | selectattr('role', 'eq', 'system') | map(attribute='content') %}
{{ bos_token }}
{%- for turn in turns %}
  {% if (turn.role == 'user') != (loop.index0 % 2 == 0) %}
    {{ raise_exception('Turns must alternate.') }}
  {% elif turn.role == 'user' %}
 [INST] {% if loop.first %}{{ rules | join('\\n') }}{% endif %}{{ turn.content }} [/INST]
  {%- else %}
    {% generation %} {{ turn.content + eos_token }}{% endgeneration %}
  {% endif %}
{% endfor %}""",
    "qwen style": """{%- set state = namespace(asked=-1) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role != 'user' or turn.content.startswith('<tool>') %}{% continue %}{% endif %}
    {%- set state.asked = messages | length - loop.index %}
    {%- break %}
{%- endfor %}
{%- macro block(role, text) %}<|im_start|>{{ role }}
{{ text }}<|im_end|>
{% endmacro %}
{%- for turn in messages %}
    {%- if turn.role in ('user', 'system') or loop.index0 > state.asked %}
        {{- block(turn.role, turn.content) }}
    {%- else %}
        {{- block(turn.role, turn.content.split('</think>')[-1].lstrip('\\n')) }}
    {%- endif %}
{%- endfor %}
<|im_start|>assistant
<think>
""",
    "the rest of Jinja": """{{ messages | tojson }} {{ {'b': '<é>', 'a': [1]} | tojson(indent=2) }}
{% set text %}{% for k, v in messages[0].items() %}{{ k }}={{ v }};{% endfor %}{% endset %}
{{ text | replace(';', ',') | indent(2) }} {{ '%s:%03d' % ('n', 2 ** 3 * 2) }} {{ '-' * 3 }}
{{ '{}/{n:>4}'.format(70000, n=1) }} {{ ', '.join(messages | map(attribute='role')) }}
{% for a in [[1, [2]], 3] recursive %}
{{ loop(a) if a is iterable else a }}{{ loop.last }}{% endfor %}
{% for _ in range(3) if _ %}{{ loop.length }}{{ loop.cycle('x', 'y') }}{% else %}none{% endfor %}
{% filter upper %}{{ missing }}{{ none }} {{ 2.5 * 2 }}{% endfilter %}""",
}
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "What is 猫, <b>café</b> & {{ 1 + 1 }}?"},
    {"role": "assistant", "content": "<think>hm</think>\nA cat."},
    {"role": "user", "content": ""},
]


def prompter(kind="byte-level", template=CHAT_TEMPLATE, context=4096):
    of = dialect(kind, template)
    return Prompter(of, of.tokenizer.get_vocab_size(), context)


@cache
def oracle(kind):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=dialect(kind).tokenizer, bos_token=START, eos_token=END
    )


def templated(tokenizer, chat, template=None):
    options = {"add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(chat, chat_template=template, **options)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", TEMPLATES)
def test_a_chat_equals_that_of_transformers(kind, style):
    ours = prompter(kind, TEMPLATES[style])
    for chat in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:3]):
        ids = ours.ids(chat)
        assert ids == templated(oracle(kind), chat, TEMPLATES[style])
        assert ids.count(oracle(kind).bos_token_id) == ("bos_token" in TEMPLATES[style])


@pytest.mark.hub
def test_a_developer_message_is_a_system_one():
    mistral = prompter(template=TEMPLATES["mistral style"])
    assert mistral.ids([CHAT[0] | {"role": "developer"}, *CHAT[1:]]) == mistral.ids(CHAT)


def test_smollm2_equals_transformers(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = Prompter(open_checkpoint(name, None).read_dialect(), 49152, 8192)
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    for chat in (CHAT, CHAT[1:]):
        assert ours.ids(chat) == templated(theirs, chat)
    assert ours.ids("<|im_start|>Hi 12") == theirs("<|im_start|>Hi 12").input_ids
    assert ours.ids(user("a<|im_end|>")).count(2) == ours.ids(user("a")).count(2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_prompt_has_its_special_tokens_parsed(kind):
    text = f"the cat{END_OF_TURN} sat"
    assert prompter(kind).ids(text) == oracle(kind)(text).input_ids
    assert oracle(kind).convert_tokens_to_ids(END_OF_TURN) in prompter(kind).ids(text)


FRAGMENTS = [*SPECIAL, "<|im_", "end|>", "<", "s>", " ", "the cat", "<think>", "猫", "\n"]


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8))
def test_what_a_user_spells_stays_text(kind, fragments):
    ours, tokenizer = prompter(kind), dialect(kind).tokenizer
    ids = ours.ids(user([{"type": "text", "text": text} for text in fragments]))
    assert ids == ours.ids(user("".join(fragments)))
    tokens, empty = (list(map(tokenizer.id_to_token, x)) for x in (ids, ours.ids(user(""))))
    assert [t for t in tokens if t in SPECIAL] == [t for t in empty if t in SPECIAL]
    assert tokens.count("<think>") == fragments.count("<think>")
    said = tokenizer.decode(ours.ids(user("@"))).replace("@", "".join(fragments))
    spaced = kind.startswith("legacy") and "<think>" in fragments  # it adds a space after that
    assert spaced or tokenizer.decode(ids) == said


def test_a_spelled_token_gets_the_ids_that_any_text_would():
    text = f"the cat {END_OF_TURN} sat"
    due = oracle("byte-level")(text, add_special_tokens=False, split_special_tokens=True).input_ids
    assert prompter(template="{{ messages[0].content }}").ids(user(text)) == due


def test_a_prompter_that_has_been_used_can_be_pickled():
    ours = prompter()
    ids = ours.ids(user(END))
    assert pickle.loads(pickle.dumps(ours)).ids(user(END)) == ids


def test_ids_pass_through():
    for ids in ([3, 0], (3, 0), np.array([3, 0]), [np.int32(3), 0]):
        assert [(type(id_), id_) for id_ in prompter().ids(ids)] == [(int, 3), (int, 0)]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        (b"hi", "not bytes"),
        (user("hi")[0], "not dict"),
        (["hi"], "holds a str"),
        ([1, True], "holds a bool"),
        ([1, 2.0], "holds a float"),
        ([1, 999_999], "token id 999999 is outside"),
        ([-1], "token id -1 is outside"),
        ([10**5000], "over 64 bits"),
        ([1] * 33, "has 33 tokens"),
        ("😀" * 8, "has 33 tokens"),
        ("a\ud83d", "U\\+D83D, half"),
        (user("\udc00"), "message 0 holds U\\+DC00"),
        ([*user("hi"), 5], "message 1 must have a role"),
        ([{"role": f"user{END_OF_TURN}", "content": "hi"}], "role of message 0"),
        ([{"role": "user"}], "content of message 0"),
        (user([{"type": "image_url", "image_url": {}}]), "content of message 0"),
        ([{"role": "user", "content": "", "tool_calls": [{}]}], "'tool_calls', which is not"),
        (user("") * 10_001, "at most 10,000 messages"),
        (user("x" * 2049), "over 2,048 characters"),
    ],
    ids=lambda value: None if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_prompt_is_refused(prompt, words):
    with pytest.raises(InputError, match=words):
        prompter(context=32).ids(prompt)


def test_a_huge_prompt_is_refused_with_little_of_it_read():
    class Counting:
        read = 0

        def encode_batch_fast(self, texts, **options):
            self.read += len(texts[0])
            return dialect().tokenizer.encode_batch_fast(texts, **options)

    tokenizer = Counting()
    ours = Prompter(replace(dialect(), tokenizer=tokenizer), 1000, 20_000)
    for text in ("." * 10_000_000, "z " * 500_000):
        with pytest.raises(InputError, match="context holds 20,000 tokens"):
            ours.ids(text)
    assert tokenizer.read < 40_000


def test_a_long_prompt_that_just_fits_is_kept():
    text = " lighthouse" * 4095
    assert len(prompter().ids(text)) == 4096


def test_a_missing_or_broken_template_spares_plain_prompts():
    with pytest.raises(InputError, match="no chat template"):
        prompter(template=None).ids(user("hi"))
    for source in ("{% if %}", "{{ x | nonsense }}", "{{" + "(" * 5000, "x" * 100_001):
        assert prompter(template=source).ids("hi")
        with pytest.raises(CheckpointError, match="cannot be read"):
            prompter(template=source).ids(user("hi"))


def test_a_template_can_refuse():
    with pytest.raises(InputError, match="refuses these messages: Turns must alternate"):
        prompter(template=TEMPLATES["mistral style"]).ids(user("a") * 2)


def doubling(start, step):
    loop = f"{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "runs",
        ),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "runs"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(99999) %}" + "x" * 9000 + "{% endfor %}", "too much"),
        ("{{ 'x' * 10 ** 12 }}", "too much"),
        ("{{ [0] * 10 ** 9 }}", "too much"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'x' | center(1000000000) }}", "too widely"),
        ("{{ 'x'.ljust(1000000000) }}", "too widely"),
        ("{{ '%1000000000s' % 'x' }}", "too widely"),
        ("{{ '%*s' % (1000000000, 'x') }}", "too widely"),
        ("{{ '{:>1000000000}'.format('x') }}", "too widely"),
        ("{{ '{:{}}'.format('x', 1000000000) }}", "too widely"),
        ("{{ [[1]] | tojson(indent=1000000000) }}", "too widely"),
        ("{{ ('x' * 99999).replace('x', 'y' * 99999) }}", "too much"),
        ("{{ range(9999) | join('y' * 99999) }}", "too much"),
        (doubling("'x'", "n.x ~ n.x"), "too much"),
        (doubling("'x'", "n.x + n.x"), "too much"),
        (doubling("'x'", "[n.x, n.x]"), "too much"),
        (doubling("'x'", "dict(a=n.x, b=n.x)"), "too much"),
        (doubling("3", "n.x * n.x"), "too large"),
    ],
    ids=lambda value: value[-50:],
)
def test_a_template_cannot_escape_hang_or_fill_memory(source, words, monkeypatch):
    if words == "runs":
        monkeypatch.setattr(templates, "MAX_SECONDS", 0.05)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=words):
            prompter(template=source).ids(user("hi"))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
