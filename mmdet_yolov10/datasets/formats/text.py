"""Reads label files as text, JSON, XML or YAML, with errors that name the file and the line."""

import gc
import json
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import yaml
from defusedxml import DefusedXmlException, ElementTree

from yolov10_runtime.errors import DataError

MAX_YAML_BYTES = 2_000_000
MAX_YAML_DEPTH = 20
MAX_YAML_ALIASES = 20
# What an entry with a missing key or a value of the wrong type raises.
PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def describe_parse_error(error: Exception) -> str:
    """Return "malformed (cause)" for one of `PARSE_ERRORS`."""
    return f"malformed ({error}{' is missing' if isinstance(error, KeyError) else ''})"


def _read_bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from None


def read_text(path: str | Path, errors: str = "strict") -> str:
    """Read a text file, without its byte-order mark.

    Args:
        path: A file in UTF-8, or in the UTF-16 that some Windows tools write.
        errors: As for `bytes.decode`.

    Raises:
        DataError: The file cannot be opened or decoded.
    """
    data = _read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def read_lines(path: str | Path) -> list[str]:
    """Return a text file's lines without surrounding whitespace. Raises DataError if unreadable."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_json(path: Path) -> Any:
    """Return a JSON file's content. Raises DataError with the line and column if it is invalid."""
    was_gc_enabled = gc.isenabled()
    gc.disable()  # it would traverse the growing object tree repeatedly
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Is the file truncated?"
        ) from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be a label file.") from None
    finally:
        if was_gc_enabled:
            gc.enable()


class EntityError(DataError):
    """The XML declares entities, which can read other files or exhaust memory."""


def read_xml(path: Path) -> Element:
    """Return an XML file's root element. Raises DataError if it is invalid or declares entities."""
    data = _read_bytes(path)
    try:
        return ElementTree.fromstring(data)
    except DefusedXmlException:
        raise EntityError(f"{path} declares XML entities, which labels never need.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(
            f"{path} is not valid XML ({error}). Is it truncated, or not saved as UTF-8?"
        ) from None


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that keeps every scalar as text, for classes named `no`, `on` or `007`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    problem = f"the key {key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Return a YAML file's content, with every scalar as a string.

    Raises:
        DataError: The file is invalid, or exceeds the size, nesting or alias limit.
    """
    if path.stat().st_size > MAX_YAML_BYTES:
        raise DataError(f"{path} exceeds the limit of {MAX_YAML_BYTES:,} bytes for a data.yaml.")
    text = read_text(path)
    try:
        _validate_yaml_limits(text, path)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DataError(f"{path}{line}: not valid YAML ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        raise DataError(
            f"{path}, character {error.position}: not valid YAML ({error.reason})."
        ) from None


def _validate_yaml_limits(text: str, path: Path) -> None:
    """Raise DataError for nesting or aliases that could exhaust the stack or memory."""
    depth = alias_count = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        alias_count += isinstance(event, yaml.AliasEvent)
        if depth > MAX_YAML_DEPTH or alias_count > MAX_YAML_ALIASES:
            raise DataError(
                f"{path}, line {event.start_mark.line + 1}: exceeds the limit of {MAX_YAML_DEPTH} "
                f"levels of nesting or {MAX_YAML_ALIASES} aliases."
            )
