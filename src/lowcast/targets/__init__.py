"""Hardware, as data."""

from lowcast.targets.files import built_in_names, load_target
from lowcast.targets.target import Target

__all__ = ["Target", "built_in_names", "load_target"]
