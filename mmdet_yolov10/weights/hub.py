"""Resolves a weights argument to a local file, downloading from the hub or a URL if necessary."""

import hashlib
import re
from http.client import InvalidURL
from os import PathLike
from pathlib import Path
from urllib.parse import urlparse

import torch

from yolov10_runtime.errors import WeightsError
from yolov10_runtime.media.urls import redact_url, redact_urls

HUB_NAME = re.compile(r"(?:jameslahm/)?(yolov10[nsmblx])")


class _NoWeightsError(WeightsError, FileNotFoundError):
    """Also a FileNotFoundError, which callers of MMEngine's loader expect."""


def resolve_weights_file(source: str | PathLike[str]) -> Path:
    """Returns the local file for a path, a hub name such as 'yolov10s', or an HTTP(S) URL.

    Raises:
        WeightsError: If the file does not exist or cannot be downloaded.
    """
    path, text = Path(source).expanduser(), str(source)
    if path.is_file():
        return path
    if match := HUB_NAME.fullmatch(text):
        return _download_from_hub(f"jameslahm/{match[1]}")
    if text.startswith(("http://", "https://")):
        return download_weights(text)
    raise _NoWeightsError(
        f"No weights at {redact_urls(text)}. Give a checkpoint file, or a hub name from yolov10n "
        "to yolov10x."
    )


def _download_from_hub(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    def download_files(local_files_only: bool) -> Path:
        hf_hub_download(repository, "config.json", local_files_only=local_files_only)
        return Path(
            hf_hub_download(repository, "model.safetensors", local_files_only=local_files_only)
        )

    try:
        try:
            return download_files(local_files_only=True)
        except FileNotFoundError:
            return download_files(local_files_only=False)
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        raise WeightsError(
            f"{repository} could not be downloaded from huggingface.co ({type(error).__name__}). "
            "Check the connection, or download the weights yourself and give their path."
        ) from None


def download_weights(url: str) -> Path:
    """Returns the file for `url` in PyTorch's hub cache, and downloads it if it is not there.

    Raises:
        WeightsError: If the URL contains credentials, or the download fails.
    """
    if "@" in urlparse(url).netloc:  # urllib would resolve the credentials as part of the host name
        raise WeightsError(f"{redact_url(url)}: a weights URL cannot contain a user or password.")
    name = Path(urlparse(url).path).name
    cache_directory = Path(torch.hub.get_dir()) / "checkpoints"
    # PyTorch's cache is keyed by file name, which is unique only if it contains a hash.
    if not torch.hub.HASH_REGEX.search(name) or not re.search(r"-[0-9a-f]{8}", name):
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{name}"
    if not (cache_directory / name).is_file():
        cache_directory.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(cache_directory / name))
        except (OSError, InvalidURL) as error:
            reason = error if isinstance(error, OSError) else "invalid URL"  # its text has the URL
            raise WeightsError(f"{redact_url(url)} could not be downloaded: {reason}.") from None
    return cache_directory / name
