"""Finds the folder that a sweep's run began in, before its cap on replies was raised.

A folder's name depends on the cap. In a new folder, every reply would be paid for again.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from engine.api.benchmark import Benchmark
from engine.errors import InputError
from engine.running.resuming import LOWEST_RELEASED_CAP, cap_options
from engine.storage.manifest import Manifest, read_manifest

Caps = Mapping[str, int | None]


class EarlierFolders:
    """Hands out each folder once, and none that a run of the sweep has by its own name."""

    def __init__(self, taken: set[Path]) -> None:
        self._taken = taken
        self._manifests: dict[Path, dict[Path, Manifest]] = {}

    def take(self, benchmark: Benchmark, out: Path, folder_for: Callable[[Caps], Path]) -> Path:
        """`folder_for` names the run's folder, had it other caps. With none lower, give `out`."""
        wanted = {name: getattr(benchmark, name) for name in cap_options(benchmark)}
        if out.exists() or not any(wanted.values()):
            return out
        manifests = self._runs_in(out.parent)
        firsts = {
            tuple((name, manifest.identity.get(name)) for name in wanted)
            for manifest in manifests.values()
            if _is_raised(wanted, manifest.identity, manifest.default_cap)
        }
        found = {folder_for(dict(caps)) for caps in firsts}.intersection(manifests) - self._taken
        best = max(sorted(found), key=lambda path: _fit(wanted, manifests[path]), default=out)
        self._taken.add(best)
        return best

    def _runs_in(self, parent: Path) -> dict[Path, Manifest]:
        if parent not in self._manifests:
            self._manifests[parent] = found = {}
            for file in parent.glob("*/run.json"):
                with suppress(InputError):
                    found[file.parent] = read_manifest(file.parent)
        return self._manifests[parent]


def _is_raised(wanted: Caps, earlier: Caps, default: int | None) -> bool:
    return all(
        cap == earlier.get(name)
        or (cap or 0) >= (earlier.get(name) or default or LOWEST_RELEASED_CAP)
        for name, cap in wanted.items()
    )


def _fit(wanted: Caps, manifest: Manifest) -> tuple[bool, int]:
    """The folder whose caps are now the nearest from below has the fewest replies cut off."""
    now = sum(manifest.options.get(name) or 0 for name in wanted)
    return _is_raised(wanted, manifest.options, manifest.default_cap), now
