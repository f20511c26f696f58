"""Finds a model, by folder or hub id, and reads what routers must know about it."""

import json
from pathlib import Path
from typing import Any

import msgspec

from kvroute_protocols.cards import ModelCard, TextFiles
from kvroute_protocols.errors import UserError, first_line
from kvroute_worker.models.weights import digest_weights

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
# In order of preference. Many repositories hold the same weights in several formats.
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")
# transformers loads the first of these that exists. An index names the shards.
_WEIGHT_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class LocalModel(msgspec.Struct, frozen=True, kw_only=True):
    """A model whose files are on this machine."""

    folder: Path
    card: ModelCard
    files: TextFiles
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]


def load_model(
    model: str, *, weights: bool, name: str | None = None, context_length: int | None = None
) -> LocalModel:
    """Read a model from a folder or a hub id. This blocks while it downloads, and shows the progress."""
    is_path = model.startswith(("/", ".", "~")) or Path(model).exists()
    folder = Path(model).expanduser() if is_path else _download(model, weights)
    if not folder.is_dir():
        raise UserError(f"The model folder {model!r} does not exist. Give a folder or a Hugging Face id.")
    for required in ("config.json", "tokenizer.json"):
        if not (folder / required).is_file():
            raise UserError(f"The model {model!r} has no {required}. Use a model in transformers' format.")
    # Every byte is read, which also fills the page cache from which the model is loaded next.
    digest = weights_digest(folder) if weights else ""
    if weights and not digest:
        raise UserError(f"The model {model!r} has no weights. Add model.safetensors, or use --engine mock.")

    config = _read_config(folder)
    tokenizer_config = _read_json(folder / "tokenizer_config.json")
    for key, token in _read_json(folder / "special_tokens_map.json").items():
        if tokenizer_config.get(key) is None:
            tokenizer_config[key] = token
    templates = _read_templates(folder, tokenizer_config.pop("chat_template", None))
    files = TextFiles(
        tokenizer_json=_read_text(folder / "tokenizer.json").encode(),
        tokenizer_config_json=json.dumps(tokenizer_config, sort_keys=True).encode(),
        chat_templates=templates,
    )
    context_length = context_length or next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    if not isinstance(context_length, int):
        raise UserError(f"The config.json of {model!r} states no context length. Give --context-length.")
    card = ModelCard(
        name=name or model,
        context_length=context_length,
        files_digest=files.digest(),
        vocab_size=config.get("vocab_size") or 0,
        weights=digest,
    )
    generation_config = _read_json(folder / "generation_config.json")
    return LocalModel(
        folder=folder,
        card=card,
        files=files,
        generation_config=generation_config,
        eos_token_ids=_eos_token_ids(folder, config, generation_config, tokenizer_config),
    )


def weights_digest(folder: Path, *, sampled: bool = False) -> str:
    """Return a digest of a folder's weights and config, or "" if it has no weights. Raises UserError.

    `sampled` reads at most 64 MiB of each file, for a process that will not load the model.
    """
    files = _weight_files(folder)
    return digest_weights(files, _read_config(folder), sampled) if files else ""


def kv_bytes_per_token(model: LocalModel) -> int:
    """Return what a token takes in a 16-bit cache, or 0 if the model's config does not say."""
    config = _read_config(model.folder)
    try:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return int(config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * head_size * 4)
    except KeyError:
        return 0


def _weight_files(folder: Path) -> list[Path]:
    """Return the files from which transformers would load the weights, or none."""
    named = _read_json(folder / "config.json").get("transformers_weights")
    for path in (folder / str(name) for name in ([named] if named else _WEIGHT_ENTRY_POINTS)):
        if path.is_file() and path.suffix == ".json":
            shards = _read_json(path).get("weight_map")
            names = set(map(str, shards.values())) if isinstance(shards, dict) else ()
            return [folder / name for name in sorted(names)]
        if path.is_file():
            return [path]
    return []


def _download(model: str, weights: bool) -> Path:
    """Fetch a model's text files from the hub, and its weights if asked, and return the folder."""
    from huggingface_hub import errors, snapshot_download

    try:
        for weight_pattern in _WEIGHT_PATTERNS:
            patterns = [*_TEXT_FILES, weight_pattern] if weights else _TEXT_FILES
            folder = Path(snapshot_download(model, allow_patterns=patterns))
            if not weights or _weight_files(folder):
                break
    except UserError:
        raise
    except errors.GatedRepoError:
        raise UserError(
            f"The model {model!r} is gated. Accept its terms on Hugging Face and set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no folder or Hugging Face model named {model!r}. "
            "Check the spelling, or set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # The hub's client lets through whatever its HTTP library raises.
        raise UserError(
            f"Could not download {model!r} ({first_line(error)}). "
            "Check the name and the network, or give a folder."
        ) from None
    return folder


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Restore it from the model's source.") from None


def _read_json(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        # Python's own parser, since transformers writes Infinity into some configs.
        content = json.loads(_read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from the model's source.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. Restore it from the model's source.")
    return content


def _read_config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    language_model = config.get("text_config") or {}
    return config | {key: value for key, value in language_model.items() if value is not None}


def _read_templates(folder: Path, configured: str | list[dict[str, str]] | None) -> dict[str, str]:
    """Return the chat templates by name. As in transformers, files override tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths["default"] = folder / "chat_template.jinja"
    if templates := {name: _read_text(path) for name, path in paths.items() if path.is_file()}:
        return templates
    configured = configured or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(configured, str):
        return {"default": configured}
    return {entry["name"]: entry["template"] for entry in configured or ()}


def _eos_token_ids(
    folder: Path, config: dict[str, Any], generation_config: dict[str, Any], tokenizer_config: dict[str, Any]
) -> frozenset[int]:
    """Return the end tokens of the generation config and the tokenizer; often only one has them all."""
    stated = generation_config.get("eos_token_id")
    if stated is None:
        stated = config.get("eos_token_id")
    ids = {stated} if isinstance(stated, int) else set(stated or ())
    token = tokenizer_config.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    added_tokens = _read_json(folder / "tokenizer.json").get("added_tokens") or ()
    return frozenset(ids | {added["id"] for added in added_tokens if added["content"] == text})
