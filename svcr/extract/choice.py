"""Creating frozen models from a command's options, or from the records of a cache or a run."""

import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from svcr.cache.arrays import ModelArrays
from svcr.cache.health import find_corrupt_weights
from svcr.cache.schema import COLOUR, ModelInfo
from svcr.cache.store import Cache
from svcr.errors import SvcrError
from svcr.extract.experts.vlm import Vlm
from svcr.extract.frozen import Detector, Expert, FrozenModel, hash_subclass
from svcr.extract.registry import (
    DEFAULT_DETECTOR,
    DEFAULT_EXPERTS,
    DEFAULT_VLM_DETECTOR,
    DEFAULT_VLM_DETECTOR_OPTIONS,
    create_detector,
    create_expert,
    select_expert_options,
)
from svcr.files import CorruptFileError, hash_json
from svcr.plugins import find_plugin_subclasses

log = logging.getLogger(__name__)


class PluginModels:
    """The detectors and experts among plugins: instances, and classes that have a `name` and need no arguments."""

    def __init__(self, plugin_objects: Sequence[Any] = ()) -> None:
        self.instances = [item for item in plugin_objects if isinstance(item, FrozenModel)]
        self.classes = find_plugin_subclasses(plugin_objects, FrozenModel)  # type: ignore[type-abstract]

    def find_models(self, base: type, name: str) -> list[Any]:
        """Return the instances of `base` called `name`, or if there are none, a new instance of each such class."""
        if instances := [model for model in self.instances if isinstance(model, base) and model.name == name]:
            return instances
        classes = [cls for cls in self.classes if issubclass(cls, base) and getattr(cls, "name", None) == name]
        try:
            return [cls() for cls in classes if not inspect.isabstract(cls)]
        except TypeError as error:
            raise SvcrError(
                f"Can't instantiate {name} without arguments ({error}). Create an instance in the plugin."
            ) from None

    def find_model(self, base: type, name: str) -> Any:
        """Return the instance of `base` called `name`, or None. Raise SvcrError if there are several."""
        models = self.find_models(base, name)
        if len(models) > 1:
            raise SvcrError(f"The plugins have {len(models)} models called {name}. Give each a unique name.")
        return next(iter(models), None)


class CachedModels(NamedTuple):
    """The unloaded models that a cache was extracted with."""

    detector: Detector
    experts: list[Expert]  # without the colour expert
    anchor_count: int


def drop_none_values(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None."""
    return {key: value for key, value in options.items() if value is not None}


def build_frozen_models(
    detector: str | Path | Detector | None,
    experts: str | Sequence[str | Expert] | None,
    detector_options: dict[str, Any],
    expert_options: dict[str, Any],
    plugin_models: PluginModels,
) -> list[FrozenModel]:
    """Create the models that a command's options name.

    Args:
        detector: A source for `create_detector`, a plugin detector's name, an instance, or None for the default.
        experts: Each is "NAME", "NAME=MODEL", "none" or an instance. None gives the default experts.
        detector_options: Keywords for `create_detector`.
        expert_options: Keywords for `create_expert`.
        plugin_models: Their names take precedence over built-in names.

    Returns:
        The detector, then the experts, all unloaded. The last is always the colour expert, which is cheap.
    """
    if isinstance(experts, str):
        experts = [experts]
    expert_models: list[Expert] = []
    for expert in dict.fromkeys(DEFAULT_EXPERTS if experts is None else experts):
        if isinstance(expert, Expert):
            expert_models.append(expert)
        elif expert not in ("none", COLOUR):
            name, _, source = expert.partition("=")
            plugin_expert = plugin_models.find_model(Expert, name)
            if plugin_expert and source:
                raise SvcrError(f"{name} is defined in a plugin. Set its model there, not with {name}={source}.")
            expert_models.append(plugin_expert or create_expert(name, source or None, **expert_options))
    expert_models.append(create_expert(COLOUR))
    names = [expert.name for expert in expert_models]
    if len(set(names)) < len(names):
        raise SvcrError(f"Two experts have the same name: {', '.join(names)}. Extract them with separate commands.")

    if isinstance(detector, str):
        detector = plugin_models.find_model(Detector, detector) or detector
    if not detector and any(isinstance(expert, Vlm) for expert in expert_models):
        detector = create_detector(DEFAULT_VLM_DETECTOR, **DEFAULT_VLM_DETECTOR_OPTIONS | detector_options)
    elif not isinstance(detector, Detector):
        detector = create_detector(str(detector or DEFAULT_DETECTOR), **detector_options)
    elif detector_options:
        raise SvcrError(f"anchor_rule, size and views can't change a detector object. Set them on {detector.name}.")
    return [detector, *expert_models]


def restore_cached_models(
    store: Cache,
    plugin_models: PluginModels,
    with_experts: bool,
    detector_options: dict[str, Any],
    expert_options: dict[str, Any],
) -> CachedModels | None:
    """Recreate a cache's models, with the given options overriding the stored ones.

    Returns:
        None if the cache has no detector. `experts` is empty unless `with_experts` is true.

    Raises:
        SvcrError: The cache has several detectors, or a required model is corrupt or has changed.
    """
    for fingerprint in store.manifest.models:
        directory = store.get_model_directory(fingerprint)
        # Without model.json, the arrays give the role: a text tower has `readable`, and a detector has `boxes`.
        is_required = (with_experts and not (directory / "readable").is_dir()) or (directory / "boxes").is_dir()
        if not store.find_model(fingerprint) and is_required:
            raise SvcrError(
                f"{directory / 'model.json'} is corrupt, so its model is unknown. "
                f"Name the models with --detector and --expert, or run `svcr cache remove {fingerprint}`."
            )
    valid_models = list(filter(None, map(store.find_model, store.manifest.models)))
    detectors = [model for model in valid_models if model.info.is_detector]
    if len(detectors) > 1:
        labels = ", ".join(detector.info.label for detector in detectors)
        raise SvcrError(f"{store.root} has several detectors: {labels}. Select one with --detector.")
    if not detectors:
        return None
    experts = [
        _restore_cached_model(model, plugin_models, select_expert_options(model.info.name, expert_options))
        for model in valid_models
        if with_experts and model.info.detector and model.info.name != COLOUR
    ]
    unique_experts = {hash_json([expert.name, expert.identity(), hash_subclass(expert)]): expert for expert in experts}
    detector = _restore_cached_model(detectors[0], plugin_models, detector_options)
    return CachedModels(detector, list(unique_experts.values()), detectors[0].info.anchors)


def _restore_cached_model(model: ModelArrays, plugin_models: PluginModels, overrides: dict[str, Any]) -> Any:
    info = model.info
    weights = info.locate_stored_weights(model.directory / "weights")
    option = "--detector" if info.detector is None else f"--expert {info.name}"
    if info.built_in and find_corrupt_weights(model.directory, info):
        weights = Path(info.source).expanduser()  # the original, from which extraction repairs the copy
        if not weights.exists():
            raise SvcrError(f"The cache's copy of {info.label} is corrupt. To repair it, give its weights to {option}.")
    if not _matches_info(_restore_model(info, weights, plugin_models), info):
        raise SvcrError(
            f"{info.label} differs from the model that the cache was extracted with, or the cache's copy is corrupt. "
            f"Give {option} the original model to continue, or the new model to extract again."
        )
    if overrides and not info.built_in:
        raise SvcrError(
            f"An option can't change the {' or '.join(overrides)} of {info.name}, which is user-defined. "
            "Set it in the model's code."
        )
    log.info("Using the cached model %s", info.label)
    return _restore_model(info.model_copy(update={"options": info.options | overrides}), weights, plugin_models)


def restore_run_models(
    infos: Sequence[ModelInfo], locate_weights: Callable[[ModelInfo], Path | None], plugin_models: PluginModels
) -> tuple[Detector, list[Expert]]:
    """Recreate the detector and the experts that a run was trained on.

    Args:
        infos: The run's records, with the detector first.
        locate_weights: Returns the path of the run's copy of a model's weights, or None if it has no copy.
        plugin_models: They supply the user-defined models.

    Raises:
        SvcrError: A model is unavailable, or differs from its record.
    """
    models = [_restore_model(info, locate_weights(info), plugin_models) for info in infos]
    for info, model in zip(infos, models, strict=True):
        if not _matches_info(model, info):
            raise SvcrError(
                f"The run was trained on {info.label}, and {model.source or model.name} here has other weights or "
                f"settings, or other code. Supply the same model, or extract and train with this one.\n"
                f"Expected: {info.identity}\nActual:   {model.identity()}"
            )
    return models[0], models[1:]


def _matches_info(model: FrozenModel, info: ModelInfo) -> bool:
    # Compared as JSON, in which a tuple equals the list that it was stored as.
    return hash_json(model.identity()) == hash_json(info.identity) and info.code in ("", hash_subclass(model))


def _restore_model(info: ModelInfo, weights: Path | None, plugin_models: PluginModels) -> Any:
    if not info.built_in:
        candidates = plugin_models.find_models(Detector if info.detector is None else Expert, info.name)
        if not candidates:
            raise SvcrError(
                f"{info.name} is defined in your own Python code. Pass it with --plugin FILE.py, or with "
                "Predictor(run, models=[...])."
            )
        return max(candidates, key=lambda model: _matches_info(model, info))
    if weights and not weights.exists():
        raise CorruptFileError(weights, "is missing")
    if weights:
        source = str(weights)
    elif info.commit:
        source = f"{info.source.partition('@')[0]}@{info.commit}"
    else:
        source = info.source
    if info.detector is None:
        model: FrozenModel = create_detector(source, **info.options)
    else:
        model = create_expert(info.name, source or None, **info.options)
    model.source = info.source  # the user's original value, for messages and records
    return model
