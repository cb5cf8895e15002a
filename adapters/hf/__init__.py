"""Models that transformers runs in this process. torch is imported only when one is loaded."""

from contextlib import AbstractAsyncContextManager

from adapters.hf.recipes import Batch, Head, Recipe
from adapters.hf.registry import find_recipe, recipe_digest
from adapters.local.settings import checked_settings
from adapters.local.starting import start
from engine.api.models import ChatModel, ModelSpec, RewardModel
from engine.errors import InputError
from engine.plugins import require_extra

__all__ = ["Batch", "Head", "Recipe"]

_MODULES = ("torch", "transformers", "accelerate")


def open_chat(spec: ModelSpec) -> AbstractAsyncContextManager[ChatModel]:
    require_extra("models", *_MODULES)
    return start("adapters.hf.chat:serve", spec.gpus, checked_settings(spec))


def open_reward(spec: ModelSpec) -> AbstractAsyncContextManager[RewardModel]:
    require_extra("models", *_MODULES)
    settings = checked_settings(spec)
    if settings.is_dpo:
        if settings.ref_model == settings.model and not settings.revision:
            raise InputError("`ref_model` is the model itself, so every reward would be 0")
        return start("adapters.hf.dpo:serve", spec.gpus, settings)
    recipe = find_recipe(settings)
    if recipe.render_pair and not settings.allow_pairwise:
        raise InputError(f"{spec.name} only compares two answers, and this run scores each alone")
    code = recipe_digest(recipe, settings)
    return start("adapters.hf.classifier:serve", spec.gpus, settings, recipe, code=code)
