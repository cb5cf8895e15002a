"""From a model's id to its recipe: the user's, a package's, a built-in one or the default."""

from pathlib import Path
from pkgutil import resolve_name
from runpy import run_path
from types import ModuleType

from msgspec.structs import astuple

from adapters.hf.families import BUILT_IN, NOT_BUILT_IN
from adapters.hf.recipes import Head, Recipe
from adapters.local.settings import Settings, loading
from engine import plugins
from engine.digests import digest
from engine.errors import InputError, unknown
from engine.running.provenance import code_digest

_GROUP = "reward_recipes"


def find_recipe(settings: Settings) -> Recipe:
    """This may import the user's code, so call it off the event loop."""
    wanted = settings.recipe or settings.model
    if not isinstance(wanted, str):
        return _checked(wanted, "`recipe`")
    if wanted in plugins.names(_GROUP):
        with loading(f"the recipe for {wanted}"):
            return _checked(plugins.load(_GROUP, wanted), f"the entry point {wanted}")
    if wanted in BUILT_IN:
        return BUILT_IN[wanted]
    if wanted in NOT_BUILT_IN:
        raise InputError(f"{wanted} needs a recipe that is not built in: see docs/reward-models.md")
    if not settings.recipe:
        return Recipe(name="default", quantized=True)
    if ":" not in wanted:
        raise unknown("recipe", wanted, {*BUILT_IN, *plugins.names(_GROUP), "FILE.py:NAME"})
    with loading(f"the recipe {wanted}"):
        return _checked(_imported(wanted), wanted)


def recipe_digest(recipe: Recipe, settings: Settings) -> str:
    """Differs whenever the recipe may score differently."""
    parts = [*astuple(recipe), *(astuple(recipe.loader) if isinstance(recipe.loader, Head) else ())]
    plain = [part for part in parts if isinstance(part, str | bool | None)]
    code: list[object] = list(filter(callable, parts))
    source = settings.recipe.rpartition(":")[0] if isinstance(settings.recipe, str) else ""
    if source.endswith(".py"):  # it is run anew each time, and leaves no module to be known by
        plain.append(digest(Path(source).read_bytes()))
        code.append(module := ModuleType("recipe"))
        module.__file__ = source
    return digest((plain, code_digest(*code)))


def _imported(reference: str) -> object:
    source, _, name = reference.rpartition(":")
    return run_path(source).get(name) if source.endswith(".py") else resolve_name(reference)


def _checked(recipe: object, origin: str) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise InputError(f"{origin} must be an adapters.hf.Recipe, not {recipe!r}")
    return recipe
