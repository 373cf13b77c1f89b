"""Unwraps MMEngine's wrappers of models, datasets and transforms."""

from collections.abc import Iterator
from typing import Any

from mmengine.model import BaseTTAModel, is_model_wrapper


def unwrap_model(model: Any) -> Any:
    """Returns the model inside DistributedDataParallel."""
    return model.module if is_model_wrapper(model) else model


def unwrap_detector(model: Any) -> Any:
    """Returns the model inside DistributedDataParallel and test-time augmentation."""
    model = unwrap_model(model)
    return model.module if isinstance(model, BaseTTAModel) else model


def unwrap_datasets(dataset: Any) -> list[Any]:
    """Returns the datasets inside wrappers such as ConcatDataset; built datasets or configs."""
    children = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    if children[0] is None:
        return [dataset]
    return [leaf for item in children for leaf in unwrap_datasets(item)]


def iter_transforms(owner: Any) -> Iterator[Any]:
    """Yields each transform and nested container of `owner`, a built dataset or pipeline."""
    for name in ("dataset", "datasets", "pipeline", "transforms"):
        children = getattr(owner, name, None)
        for child in children if isinstance(children, list | tuple) else [children]:
            if child is not None:
                yield child
                yield from iter_transforms(child)


def get_device_batch_size(dataloader: Any) -> int:
    """Returns the number of images that `dataloader` yields per step on one device."""
    return dataloader.batch_size or dataloader.batch_sampler.batch_size


def get_metainfo(dataset: Any) -> dict:
    """Returns `dataset.metainfo`, or the first entry if a ConcatDataset holds a list of them."""
    return dataset.metainfo if isinstance(dataset.metainfo, dict) else dataset.metainfo[0]
