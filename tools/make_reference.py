"""Writes docs/reference.md from the docstrings. tests/test_docs.py checks that it is current."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmdet_yolov10  # isort: skip  (it must be imported before mmdet)
from mmengine import registry

import yolov10_runtime

REFERENCE_FILE = Path(__file__).parent.parent / "docs" / "reference.md"
_REGISTRIES = {
    "Models": (registry.MODELS, registry.TASK_UTILS),
    "Data": (registry.DATASETS, registry.TRANSFORMS, registry.FUNCTIONS),
    "Training": (registry.RUNNERS, registry.LOOPS, registry.HOOKS, registry.LOG_PROCESSORS),
    "Optimisation": (
        registry.OPTIM_WRAPPERS,
        registry.OPTIM_WRAPPER_CONSTRUCTORS,
        registry.PARAM_SCHEDULERS,
    ),
    "Evaluation": (registry.METRICS,),
}
_TABLE_HEADINGS = dict(Args="Argument", Attributes="Attribute")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*(?:\n|$))+)", re.M)


def list_registered() -> dict[str, dict[str, Any]]:
    """Returns the plugin's registered classes and functions by section, then by name."""
    return {
        title: {
            name: entry
            for root in roots
            for scope in (root, *root.children.values())
            for name, entry in sorted(scope.module_dict.items())
            if entry.__module__.startswith("mmdet_yolov10.")
        }
        for title, roots in _REGISTRIES.items()
    }


def iter_api() -> Iterator[tuple[str, Any]]:
    """Yields (name, object) for each public function and class, and for its public methods."""
    members = {n: getattr(p, n) for p in (mmdet_yolov10, yolov10_runtime) for n in p.__all__}
    for name, member in sorted(members.items(), key=lambda item: (item[0][0].isupper(), item[0])):
        if callable(member):
            yield name, member
        for key, method in vars(member).items() if inspect.isclass(member) else ():
            if inspect.isfunction(method) and (key == "__call__" or not key.startswith("_")):
                yield f"{name}.{key}", method


def format_signature(name: str, member: Any) -> str:
    """Returns the call without annotations, whose text differs between Python versions."""
    signature = inspect.signature(member)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_section(match: re.Match) -> str:
    """Converts one Google-style section to a table or a paragraph."""
    title, body = match.groups()
    if title not in _TABLE_HEADINGS:
        return f"**{title}:** {' '.join(body.split())}\n"
    rows = [f"| {_TABLE_HEADINGS[title]} | Meaning |", "|---|---|"]
    for entry in re.split(r"\n(?= {4}\S)", body):
        names, _, text = " ".join(entry.split()).replace("|", "\\|").partition(": ")
        rows.append(f"| {', '.join(f'`{name}`' for name in names.split(', '))} | {text} |")
    return "\n".join(rows) + "\n"


def format_entry(name: str, member: Any) -> str:
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    signature = "" if is_error else f"`{format_signature(name, member)}`\n\n"
    text = _SECTION.sub(format_section, inspect.cleandoc(member.__doc__ or ""))
    return f"### {name}\n\n{signature}{text.strip()}\n"


def build_reference() -> str:
    parts = [
        "# Reference\n",
        "`python tools/make_reference.py` writes this page from the docstrings. The Python API is\n"
        "imported from `mmdet_yolov10`, and its prediction classes also from `yolov10_runtime`.\n"
        "The other sections list what a config names as `type`.\n",
    ]
    for title, members in {"Python API": dict(iter_api()), **list_registered()}.items():
        parts += [f"## {title}\n", *(format_entry(*item) for item in members.items())]
    return "\n".join(parts)


if __name__ == "__main__":
    REFERENCE_FILE.write_text(build_reference(), encoding="utf-8")
