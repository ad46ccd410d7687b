"""Switches experiment trackers off. They write to servers, which no sandbox of files holds back."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

from stepwatch.sandbox.patching import Function, wrap_on_import

_OFF = {
    **{"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"},
    **{"COMET_MODE": "DISABLED", "COMET_AUTO_LOG_DISABLE": "1", "COMET_START_ONLINE": "0"},
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_OF_THE_REAL_RUN = {"MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI", "CLEARML_TASK_ID"}
_FORCED_ARGUMENTS: list[tuple[str, str, dict[str, object]]] = [
    # What the script passes would win over the environment.
    ("wandb", "init", {"mode": "disabled"}),
    ("swanlab", "init", {"mode": "disabled"}),
    ("neptune", "Run.__init__", {"mode": "debug"}),
    ("neptune_scale", "Run.__init__", {"mode": "disabled"}),
    ("comet_ml", "start", {"online": False}),
    ("comet_ml", "Experiment.__init__", {"disabled": True}),
]
_HUB_WRITES = (
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("create_branch", "create_tag", "update_repo_settings", "move_repo", "super_squash_history"),
    *("delete_repo", "delete_branch", "delete_tag", "delete_file", "delete_files", "delete_folder"),
)


def switched_off(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _OF_THE_REAL_RUN} | _OFF


def install(scratch: str) -> None:
    for module, name, forced in _FORCED_ARGUMENTS:
        wrap_on_import(module, name, functools.partial(_call_with, forced))
    # An agent would take a trial away from the real sweep.
    for name in ("sweep", "agent"):
        wrap_on_import("wandb", name, lambda *call: None)
    # MLflow has no switch. Every client gets its address here, whether or not the script names a server.
    store = Path(scratch, "mlruns").as_uri()
    wrap_on_import("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri", lambda *call: store)
    # HF_HUB_OFFLINE would stop downloads too, and make a Trainer that pushes fail as it starts.
    for owner in ("HfApi.", ""):
        wrap_on_import("huggingface_hub.hf_api", f"{owner}create_repo", _pretend_to_create)
        for name in _HUB_WRITES:
            wrap_on_import("huggingface_hub.hf_api", owner + name, lambda *call: None)


def _call_with(forced: dict[str, object], real: Function, _: object, args: Any, kwargs: Any) -> Any:
    return real(*args, **kwargs | forced)


def _pretend_to_create(real: Function, _: object, args: Any, kwargs: Any) -> Any:
    name = args[0] if args else kwargs["repo_id"]
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(name if "/" in name else f"user/{name}")
