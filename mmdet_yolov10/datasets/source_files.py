"""Lists a dataset's files, excluding the images that this package has written among them."""

import os
from functools import cache
from pathlib import Path

from yolov10_runtime.io.files import is_visible, iter_files
from yolov10_runtime.io.manifest import Manifest
from yolov10_runtime.io.output_directory import get_output_directory
from yolov10_runtime.media.images import IMAGE_SUFFIXES

from .cache import memoize_in_index


def is_image(path: str) -> bool:
    """Return whether `path` has an image suffix and is not a hidden file."""
    name = os.path.basename(path)
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and is_visible(name)


def list_source_images(root: Path) -> list[str]:
    """Return the paths of the images among `list_source_files(root)`."""
    return list(filter(is_image, list_source_files(root)))


@memoize_in_index
def list_source_files(root: str | Path) -> list[str]:
    """Return the file paths below `root`, except images recorded in an output manifest.

    Visualizations and plots have no labels, and would be read as background images.
    """

    @cache
    def get_recorded_paths(directory: str) -> dict[str, tuple[str, str]]:
        """Map each recorded file path to its manifest's directory and its name in that manifest."""
        is_root = Path(directory) == Path(root)
        inherited = {} if is_root else get_recorded_paths(os.path.dirname(directory))
        (manifest := Manifest(Path(directory))).reload()
        recorded = {
            os.path.join(directory, *name.split("/")): (directory, name)
            for name in manifest.entries
            if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
        }
        return inherited | recorded if recorded else inherited

    paths = []
    for path in iter_files(root):
        record = get_recorded_paths(os.path.dirname(path)).get(path)
        if not record or get_output_directory(record[0]).get_owner(record[1], None) == "the user":
            paths.append(path)
    return paths
