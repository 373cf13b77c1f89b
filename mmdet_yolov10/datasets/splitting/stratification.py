"""Selects about the same fraction of each class's images, without separating near-duplicates."""

import functools

import numpy as np
from scipy.sparse import csr_array

from ..annotations import AnnotationTable
from .image_groups import ImageGroups

VAL_FRACTION, MAX_VAL_IMAGES = 0.2, 5000
# A group with this fraction of the labelled images, and this many, is always divided.
_DOMINANT_FRACTION, _MIN_DOMINANT_SIZE = 0.4, 20
_MIN_CLUSTERS_TO_DIVIDE = 5  # of a class, within one group
_MIN_CHECKED_QUOTA = 5  # a smaller class does not decide whether a video's end is representative
_BACKGROUND, _LABELLED = -2, -1  # two strata that follow those of the classes


def compute_val_size(image_count: int) -> int:
    """Return how many of `image_count` labelled images to hold out."""
    return min(max(round(VAL_FRACTION * image_count), 1), MAX_VAL_IMAGES)


def _build_strata(table: AnnotationTable) -> csr_array:
    """Return the (images, classes + 2) matrix with 1 where an image belongs to a stratum."""
    # By name, so that the result does not depend on how a format numbers its classes.
    names, columns = np.unique(table.classes, return_inverse=True)
    images, classes = table.image_indices[~table.is_crowd], columns[table.labels[~table.is_crowd]]
    is_labelled = np.bincount(images, minlength=len(table)) > 0
    rows = np.concatenate([images, np.arange(len(table))])
    strata = np.concatenate([classes, len(names) + is_labelled])
    shape = (len(table), len(names) + 2)
    return csr_array((np.ones(len(rows), bool), (rows, strata)), shape).astype(np.int64)


class _Partition:
    """The groups or the clusters, with each part's image count in each stratum."""

    def __init__(self, parts: np.ndarray, strata: csr_array) -> None:
        self.parts, images = parts, np.arange(len(parts))
        self.members = csr_array((np.ones(len(parts), np.int64), (parts, images)))
        self.counts = csr_array(self.members @ strata)
        self._by_stratum = self.counts.tocsc()

    def count_images(self, mask: np.ndarray) -> np.ndarray:
        """Return the number of images of the (N,) `mask` in each part."""
        return self.members @ mask.astype(np.int64)

    def get_stratum_counts(self, stratum: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the parts that have images of `stratum`, and how many each has."""
        matrix, column = self._by_stratum, stratum % self.counts.shape[1]
        span = slice(matrix.indptr[column], matrix.indptr[column + 1])
        return matrix.indices[span], matrix.data[span]

    def get_images(self, part: int) -> np.ndarray:
        return self.members.indices[self.members.indptr[part] : self.members.indptr[part + 1]]


class StratifiedSelector:
    """Select validation images in time linear in the numbers of images and boxes.

    Args:
        table: The validated annotations of all N images.
        priorities: (N,) integers; groups are tried in the order of their lowest.
        is_trained: (N,) mask of the images that must not be selected.
    """

    def __init__(
        self, table: AnnotationTable, priorities: np.ndarray, is_trained: np.ndarray
    ) -> None:
        image_groups, self._strata = ImageGroups(table), _build_strata(table)
        self._order_clusters = functools.cache(image_groups.order_clusters)
        self._groups = _Partition(image_groups.groups, self._strata)
        self._clusters = _Partition(image_groups.clusters, self._strata)
        self._is_trained = is_trained
        self._group_priorities = np.full(self._groups.counts.shape[0], np.iinfo(np.int64).max)
        np.minimum.at(self._group_priorities, image_groups.groups, priorities)
        self._group_sizes = self._groups.counts[:, [_LABELLED]].toarray().ravel()

        self._totals = totals = self._strata.sum(0)
        self._fraction = compute_val_size(totals[_LABELLED]) / totals[_LABELLED]
        self._targets = np.maximum((self._fraction * totals).round().astype(np.int64), totals > 1)
        self._targets[_BACKGROUND] = min(
            round(self._fraction * totals[_BACKGROUND]), MAX_VAL_IMAGES
        )
        # Training keeps about half of each class at least. The soft limits are tried first.
        self._hard_limits = np.minimum((totals + 1) // 2, totals - 1).clip(0)
        self._soft_limits = np.minimum(self._targets * 3 // 2, self._hard_limits)
        self._hard_limits[_BACKGROUND] = self._soft_limits[_BACKGROUND] = totals[_BACKGROUND]
        self._classes = np.argsort(totals[:_BACKGROUND], kind="stable").tolist()  # rarest first

    def add_duplicates(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of `is_held_out` and its near-duplicates that were not trained on.

        A group that has more than doubled is not added whole.
        """
        groups, clusters = self._groups, self._clusters
        sizes = np.diff(groups.members.indptr)
        is_whole = 2 * groups.count_images(is_held_out) >= sizes
        is_whole &= groups.count_images(self._is_trained) == 0
        is_copy = clusters.count_images(is_held_out)[clusters.parts] > 0
        return (is_whole[groups.parts] | is_copy) & ~self._is_trained

    def select(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the validation images, which extends the mask `is_held_out`."""
        self._restore_selection(is_held_out)
        sizes = self._group_sizes
        is_dominant = (sizes > _DOMINANT_FRACTION * sizes.sum()) & (sizes >= _MIN_DOMINANT_SIZE)
        for group in np.flatnonzero(is_dominant).tolist():
            self._divide_dominant_group(group)
        for stratum in (*self._classes, _LABELLED):
            self._fill_stratum(stratum)
        self._add_groups(np.flatnonzero(sizes == 0), _BACKGROUND, self._targets[_BACKGROUND])
        return self._is_val

    def _restore_selection(self, is_held_out: np.ndarray) -> None:
        """Start from an earlier split, without the images that training needs or has used."""
        groups, clusters = self._groups, self._clusters
        is_val = self.add_duplicates(is_held_out)
        is_val &= clusters.count_images(self._is_trained)[clusters.parts] == 0
        # Such a group is selected again below, whole or in part.
        is_released = (groups.count_images(self._is_trained) == 0) & (
            groups.count_images(~is_val) > 0
        )
        is_released |= groups.counts @ (is_val @ self._strata > self._hard_limits) > 0
        self._is_val = is_val & ~is_released[groups.parts]
        self._val_counts = self._is_val @ self._strata

    def _fill_stratum(self, stratum: int) -> None:
        """Select whole groups toward the stratum's target, and divide groups if too few fit."""
        target, minimum = self._targets[stratum], (self._targets[stratum] + 1) // 2
        if self._val_counts[stratum] >= target:
            return
        groups, counts = self._groups.get_stratum_counts(stratum)
        self._add_groups(groups, stratum, target)
        by_size = groups[np.argsort(self._group_sizes[groups], kind="stable")]
        self._add_parts(self._groups, by_size, stratum, minimum, self._hard_limits)
        for index in np.argsort(-counts, kind="stable").tolist():
            val_count = self._val_counts[stratum]
            is_dominant = counts[index] > _DOMINANT_FRACTION * self._totals[stratum]
            if val_count >= minimum or (val_count and not is_dominant) or counts[index] < 2:
                break
            self._add_clusters(int(groups[index]), stratum, target - val_count)

    def _divide_dominant_group(self, group: int) -> None:
        """Select the group's tail if it represents all classes, or else each class's tail."""
        is_member = self._groups.parts == group
        quotas = (self._fraction * (is_member @ self._strata)).round().astype(np.int64)

        def count_selected() -> np.ndarray:
            return (is_member & self._is_val) @ self._strata

        clusters = self._order_clusters(group)
        clusters = clusters[
            self._clusters.count_images(self._is_val | self._is_trained)[clusters] == 0
        ]
        sizes = self._clusters.counts[clusters][:, [_LABELLED]].toarray().ravel()
        missing_count = quotas[_LABELLED] - count_selected()[_LABELLED]
        is_tail = np.isin(self._clusters.parts, clusters[sizes.cumsum() - sizes < missing_count])
        added_counts = is_tail @ self._strata
        is_skewed = (2 * abs(count_selected() + added_counts - quotas) > quotas) & (
            quotas >= _MIN_CHECKED_QUOTA
        )
        is_skewed |= self._val_counts + added_counts > self._hard_limits
        if not is_skewed[:_BACKGROUND].any():
            self._is_val |= is_tail
            self._val_counts += added_counts
            return
        outside_counts = self._val_counts - count_selected()
        for stratum in (*self._classes, _LABELLED, _BACKGROUND):
            missing_count = quotas[stratum] + outside_counts[stratum] - self._val_counts[stratum]
            self._add_clusters(group, stratum, missing_count)

    def _add_groups(self, groups: np.ndarray, stratum: int, target: int) -> None:
        """Select whole groups in priority order, within the soft limits."""
        groups = groups[np.argsort(self._group_priorities[groups], kind="stable")]
        self._add_parts(self._groups, groups, stratum, target, self._soft_limits)

    def _add_clusters(self, group: int, stratum: int, image_count: int) -> None:
        """Select the group's last `image_count` images of `stratum`."""
        if image_count <= 0:
            return
        clusters = self._order_clusters(group)
        clusters = clusters[np.isin(clusters, self._clusters.get_stratum_counts(stratum)[0])]
        if stratum == _LABELLED or len(clusters) >= _MIN_CLUSTERS_TO_DIVIDE:
            start = self._val_counts[stratum]
            for count, limits in (
                (image_count, self._soft_limits),
                ((image_count + 1) // 2, self._hard_limits),
            ):
                self._add_parts(self._clusters, clusters, stratum, start + count, limits)

    def _add_parts(
        self,
        partition: _Partition,
        candidates: np.ndarray,
        stratum: int,
        target: int,
        limits: np.ndarray,
    ) -> None:
        """Select candidates in order until `stratum` has `target` images, within `limits`."""
        counts = partition.counts
        for part in candidates.tolist():
            if self._val_counts[stratum] >= target:
                return
            span = slice(counts.indptr[part], counts.indptr[part + 1])
            strata, images = counts.indices[span], partition.get_images(part)
            if self._is_val[images].any() or self._is_trained[images].any():
                continue
            if (self._val_counts[strata] + counts.data[span] <= limits[strata]).all():
                self._val_counts[strata] += counts.data[span]
                self._is_val[images] = True
