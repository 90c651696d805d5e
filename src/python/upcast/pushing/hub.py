"""The upload. huggingface_hub itself applies HF_TOKEN, HF_HOME, HF_ENDPOINT and HF_HUB_OFFLINE."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    constants,
    errors,
    get_token,
)
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from ..data import InputError, brief
from .contents import Contents

_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN"
_MODEL_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")
# What a loader would take for a part of the new model: an adapter to apply, a shard, a template.
_READ_BY_LOADERS = (
    *_MODEL_WEIGHTS,
    *("adapter_config.json", "adapter_model.*", "fold_remainders.upcast", "merge_report.json"),
    *("config.json", "generation_config.json", "hf_quant_config.json", "*processor_config.json"),
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "tekken.json",
    ),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*"),
)


def check_name(label: str, name: str) -> None:
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise InputError(
            f"{label}: {brief(name)} is not a name on the Hub, such as my-name/my-model"
        ) from error


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def _look_up(api: HfApi, repo: str, branch: str | None = None) -> ModelInfo | None:
    try:
        return api.model_info(repo, revision=branch)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return None


def _outdated(contents: Contents, repo: str, found: ModelInfo | None) -> list[str]:
    """The repository's files that have to go."""
    names = [file.rfilename for file in found.siblings or []] if found else []
    holds_model = any(_matches(name, _MODEL_WEIGHTS) for name in names)
    if holds_model and not contents.is_merge and "merge_report.json" not in names:
        raise InputError(
            f"{repo} holds a whole model that Upcast did not merge, and transformers would apply an adapter "
            "beside it. Choose another repository"
        )
    return [name for name in names if name not in contents.files and _matches(name, _READ_BY_LOADERS)]


def upload(
    contents: Contents,
    repo: str,
    public: bool,
    branch: str | None,
    message: str | None,
    say: Callable[[str], None],
) -> str:
    """Returns the commit's address. Nothing is sent before the repository is known to be private enough."""
    if constants.HF_HUB_OFFLINE:
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be uploaded. Unset it")
    if get_token() is None:
        raise InputError(f"you are not logged in to the Hub. {_LOG_IN}")
    api = HfApi(library_name="upcast")
    with _explained(repo):
        if "/" not in repo:
            repo = f"{api.whoami()['name']}/{repo}"
        found = _look_up(api, repo)
        if found is None:
            api.create_repo(repo, private=not public)  # fails if it has appeared meanwhile
        elif not public and not found.private:
            raise InputError(f"{repo} is public. Add --public to upload there, or choose another repository")
        on_branch = _look_up(api, repo, branch) if branch and found else None
        # A new branch starts with the files of main.
        outdated = _outdated(contents, repo, on_branch or found)
        if branch and not on_branch:
            api.create_branch(repo, branch=branch, exist_ok=True)

        added = [CommitOperationAdd(name, source) for name, source in contents.files.items()]
        api.preupload_lfs_files(repo, added, revision=branch, free_memory=False)
        contents.require_unchanged()
        commit = api.create_commit(
            repo,
            [*added, *map(CommitOperationDelete, outdated)],
            commit_message=message or f"Upload {contents.title}, with Upcast",
            revision=branch,
        )
        if outdated:
            say(f"Removed what belonged to the model before, which the history keeps: {', '.join(outdated)}")
        if public and found and found.private:
            api.update_repo_settings(repo, private=False)
    say(f"Pushed {contents.title} to {repo}, which is {'public' if public else 'private'}")
    return str(commit.commit_url)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    again = "The same command tries again"
    try:
        yield
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        reason = f"status {status}" + (f", {error.server_message}" if error.server_message else "")
        if status in (401, 403):
            raise InputError(f"the Hub does not let you write to {repo} ({reason}). {_LOG_IN}") from error
        if status < 500 and status != 429:
            raise InputError(f"the Hub refused the upload to {repo} ({reason})") from error
        raise OSError(f"the Hub failed ({reason}). {again}") from error
    except (
        httpx.HTTPError,
        RuntimeError,
    ) as error:  # the second is how it reports a file that did not arrive
        raise OSError(f"the upload to {repo} failed: {error}. {again}") from error
    except ValueError as error:  # such as a card whose metadata is invalid
        raise InputError(str(error)) from error
