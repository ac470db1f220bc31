"""What sentence-transformers adds to a checkpoint: pooling, dense layers, prompts and limits."""

from dataclasses import dataclass
from pathlib import Path

from crosslane.checkpoints.folder import Folder, inner_path
from crosslane.checkpoints.settings import Settings, read_json
from crosslane.errors import CheckpointError
from crosslane.program import Activation, Pooling

# Each mode's name, and its flag in the older format, where modes are joined in this order.
_POOLINGS = (
    (Pooling.FIRST, "cls", "pooling_mode_cls_token"),
    (Pooling.MAX, "max", "pooling_mode_max_tokens"),
    (Pooling.MEAN, "mean", "pooling_mode_mean_tokens"),
    (Pooling.MEAN_SQRT, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling.WEIGHTED_MEAN, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling.LAST, "lasttoken", "pooling_mode_lasttoken"),
)

_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "GELU": Activation.GELU,
    "ReLU": Activation.RELU,
    "SiLU": Activation.SILU,
    "Tanh": Activation.TANH,
}

# The modules that we run, and what each may come after.
_FOLLOWS = {
    "Transformer": ("",),
    "Pooling": ("Transformer",),
    "Dense": ("Pooling", "Dense"),
    "Normalize": ("Pooling", "Dense", "Normalize"),
    "LogitScore": ("Transformer",),
}

_TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)


@dataclass(frozen=True)
class Dense:
    folder: Folder  # of its weights
    width: int
    bias: bool
    activation: Activation


@dataclass
class Modules:
    """The defaults describe a plain Transformers checkpoint."""

    transformer: Settings
    prompts: dict[str, str]
    default_prompt: str = ""
    pooling: tuple[Pooling, ...] = ()
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    max_dimensions: int | None = None
    # A decoder that scores by its next token: the id that says yes, and any that says no.
    verdict: tuple[int, int | None] | None = None


def read_modules(root: Folder) -> tuple[Folder, Modules]:
    """Return the transformer's folder too."""
    listing = root.find("modules.json")
    if listing is None:
        return root, Modules(Settings.read(None), {})
    (_, transformer), *rest = _list_modules(root, listing)

    modules = Modules(
        Settings.read(next(filter(None, map(transformer.find, _TRANSFORMER_FILES)), None)), {}
    )
    for key in ("query_length", "document_length"):
        modules.transformer.expect(key, None)
    _read_model_settings(Settings.read(root.find("config_sentence_transformers.json")), modules)
    for kind, folder in rest:
        if kind == "Pooling":
            settings = Settings.read(folder.require("config.json"))
            modules.pooling = _pooling_modes(settings)
            modules.include_prompt = settings.get("include_prompt", True)
        elif kind == "Dense":
            modules.dense += (_read_dense(folder),)
        elif kind == "LogitScore":
            modules.verdict = _read_verdict(Settings.read(folder.require("config.json")))
        else:
            modules.normalize = True
    if not (modules.verdict and opens_answer(modules.transformer)):
        modules.transformer.expect("processing_kwargs", {})
    return transformer, modules


def opens_answer(transformer: Settings) -> bool:
    """Whether the chat template is told to start the assistant's turn, and nothing else is set."""
    only = {"chat_template": {"add_generation_prompt": True}}
    return transformer.values.get("processing_kwargs") == only


def _list_modules(root: Folder, listing: Path) -> list[tuple[str, Folder]]:
    entries = read_json(listing, list)
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{listing} must list modules as objects; save the model again")
    modules: list[tuple[str, Folder]] = []
    for entry in (Settings(listing, entry) for entry in entries):
        name = entry.require("type", str)
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _FOLLOWS:
            raise entry.unsupported("the module", name, "only " + ", ".join(_FOLLOWS))
        if (modules[-1][0] if modules else "") not in _FOLLOWS[kind]:
            raise entry.error(
                f"{kind} is out of place; use a model with the order Transformer, Pooling, Dense, "
                "Normalize, or with Transformer, LogitScore"
            )
        modules.append((kind, root.subfolder(inner_path(entry.get("path", ""), listing))))
    return modules


def _read_model_settings(settings: Settings, modules: Modules) -> None:
    prompts = settings.section("prompts")
    modules.prompts = {name: prompts.get(name, "") for name in prompts.values}
    if settings.get("default_prompt_name", ""):
        known = {"query": "", "document": ""} | modules.prompts
        modules.default_prompt = settings.choice("default_prompt_name", known)
    if settings.values.get("truncate_dim") is not None:
        modules.max_dimensions = settings.count("truncate_dim")


def _pooling_modes(settings: Settings) -> tuple[Pooling, ...]:
    named = settings.values.get("pooling_mode")
    if named is None:
        flagged = tuple(mode for mode, _, flag in _POOLINGS if settings.get(flag, False))
        return flagged or (Pooling.MEAN,)
    modes = {name: mode for mode, name, _ in _POOLINGS}
    names = named if isinstance(named, list) and named else [named]
    if not all(isinstance(name, str) and name in modes for name in names):
        raise settings.unsupported("pooling_mode", named, ", ".join(modes))
    return tuple(modes[name] for name in names)


def _read_verdict(settings: Settings) -> tuple[int, int | None]:
    settings.expect("module_input_name", "causal_logits")
    has_no = settings.values.get("false_token_id") is not None
    no = settings.require("false_token_id", int) if has_no else None
    return settings.require("true_token_id", int), no


def _read_dense(folder: Folder) -> Dense:
    settings = Settings.read(folder.require("config.json"))
    settings.expect("use_residual", False)
    settings.expect("module_input_name", "sentence_embedding")
    settings.expect("module_output_name", "sentence_embedding")
    name = settings.get("activation_function", "torch.nn.Tanh")
    activation = _ACTIVATIONS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None
    if activation is None:
        raise settings.unsupported("activation_function", name, ", ".join(_ACTIVATIONS))
    return Dense(folder, settings.count("out_features"), settings.get("bias", True), activation)
