"""How text goes into a decoder, and where what comes out ends."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from crosslane.checkpoints.folder import Folder
from crosslane.checkpoints.settings import Settings, read_text
from crosslane.checkpoints.tokenizer import open_tokenizer

_SPECIAL_TOKENS = tuple(
    f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)


@dataclass(frozen=True)
class Dialect:
    # It neither pads nor truncates. add_special_tokens adds what a plain prompt starts with.
    tokenizer: Tokenizer
    chat_template: str | None  # Jinja source
    special_tokens: dict[str, str]  # by the names that templates use: bos_token, eos_token, ...
    stop_ids: frozenset[int]  # any of them ends a generation


def read_dialect(folder: Folder, config: Settings) -> Dialect:
    settings = Settings.read(folder.find("tokenizer_config.json"))
    tokenizer = open_tokenizer(folder, settings, config)
    special = _special_tokens(settings)
    if "added_tokens_decoder" not in settings.values:  # older checkpoints have a file for them
        special |= _special_tokens(Settings.read(folder.find("special_tokens_map.json")))

    # A chat model often names the end of a turn in only one of the three places.
    stop_ids = _end_ids(config) | _end_ids(Settings.read(folder.find("generation_config.json")))
    if "eos_token" in special and (end := tokenizer.token_to_id(special["eos_token"])) is not None:
        stop_ids.add(end)
    return Dialect(tokenizer, _chat_template(folder, settings), special, frozenset(stop_ids))


def _special_tokens(settings: Settings) -> dict[str, str]:
    """Each is saved as its text, or as an object that has the text."""
    return {
        name: settings.section(name).require("content", str)
        if isinstance(settings.values[name], dict)
        else settings.require(name, str)
        for name in _SPECIAL_TOKENS
        if settings.values.get(name) is not None
    }


def _end_ids(settings: Settings) -> set[int]:
    stated = settings.values.get(key := "eos_token_id")
    ids = stated if isinstance(stated, list) else [] if stated is None else [stated]
    ids = [Settings(settings.path, {key: id_}).require(key, int) for id_ in ids]
    return {id_ for id_ in ids if id_ >= 0}  # some say "none" with -1


def _chat_template(folder: Folder, settings: Settings) -> str | None:
    if path := folder.find("chat_template.jinja"):
        return read_text(path) or None
    stated = settings.values.get("chat_template")
    if isinstance(stated, dict):
        return settings.section("chat_template").get("default", "") or None
    if not isinstance(stated, list):
        return settings.get("chat_template", "") or None
    if not all(isinstance(entry, dict) for entry in stated):
        raise settings.error("chat_template must be a string, or list named templates; correct it")
    named = (Settings(settings.path, entry) for entry in stated)
    defaults = (each for each in named if each.require("name", str) == "default")
    return next((each.require("template", str) for each in defaults), None)
