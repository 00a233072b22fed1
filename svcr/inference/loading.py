"""Choosing the frozen models that will run on new images."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from svcr import defaults
from svcr.cache.schema import VLM
from svcr.cache.store import MANIFEST_FILE, Cache
from svcr.extract.choice import PluginModels, build_frozen_models, drop_none_values, restore_run_models
from svcr.extract.frozen import Detector
from svcr.extract.task import build_model_info
from svcr.inference.spec import (
    Choices,
    InferenceSpec,
    RunArgument,
    check_choices,
    find_zero_shot_models,
    parse_zero_shot_name,
    resolve_cached_spec,
)

# Finding every object takes more views and crops than finding the most likely one.
ALL_INSTANCES_CHOICES = {"views": 4, "crops": 20}
log = logging.getLogger(__name__)


def resolve_frozen_models(
    run: RunArgument,
    plugin_objects: Sequence[Any],
    choices: Choices,
    cache: str | Path | None = None,
    all_instances: bool = False,
) -> tuple[InferenceSpec, list[Any]]:
    """Resolve `run` for new images.

    Args:
        run: A trained run, or "zero-shot".
        plugin_objects: The user's own classes and instances.
        choices: zero-shot's options, where the user has set them.
        cache: If it has a detector and a vlm that match `choices`, zero-shot uses them.
        all_instances: Whether zero-shot's default models are to be those for `--all`.

    Returns:
        The spec, and its detector followed by its experts, none of them loaded.
    """
    check_choices(run, choices)
    plugin_models, named_choices = PluginModels(plugin_objects), parse_zero_shot_name(run)
    if named_choices is None:
        spec = InferenceSpec.from_run(run)
    elif named_choices or (
        cache and Path(cache, MANIFEST_FILE).exists() and find_zero_shot_models(Cache(cache), choices)
    ):
        # Of several matching vlms, prefer the one that the defaults would extract.
        preferred = {**(ALL_INSTANCES_CHOICES if all_instances else {"crops": defaults.CROP_COUNT}), **choices}
        has_preferred = find_zero_shot_models(Cache(cache or defaults.CACHE_DIRECTORY), {**named_choices, **preferred})
        spec = resolve_cached_spec(run, cache, preferred if has_preferred else choices)
        log.info("Using the cache's own %s", ", ".join(f"{info.label} {info.options}" for info in spec.frozen_models))
    else:
        return _build_zero_shot_models(plugin_models, choices, all_instances)
    detector, experts = restore_run_models(spec.frozen_models, spec.locate_frozen_weights, plugin_models)
    return spec, [detector, *experts]


def _build_zero_shot_models(
    plugin_models: PluginModels, choices: Choices, all_instances: bool
) -> tuple[InferenceSpec, list[Any]]:
    options = {**(ALL_INSTANCES_CHOICES if all_instances else {}), **choices}
    source = options.get("detector")
    is_user_detector = isinstance(source, Detector) or plugin_models.find_model(Detector, str(source))
    detector_options = drop_none_values(views=(choices if is_user_detector else options).get("views"))
    vlm_name, vlm_options = f"{VLM}={options.get('vlm', '')}", drop_none_values(crops=options.get("crops"))
    detector, vlm, *_ = build_frozen_models(source, vlm_name, detector_options, vlm_options, plugin_models)
    detector_info = build_model_info(detector, defaults.STORED_ANCHOR_COUNT)
    vlm_info = build_model_info(vlm, detector_info.anchors, detector_info)
    return InferenceSpec.for_zero_shot([detector_info, vlm_info]), [detector, vlm]
