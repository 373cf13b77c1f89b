"""Groups the images that belong on one side of the automatic split."""

import heapq
import os
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from yolov10_runtime.media.thumbnails import NEAR_DUPLICATE_DISTANCE, compute_descriptors

from ..annotations import AnnotationTable
from ..audit import near_duplicates

# A larger set of near copies is a static scene, and not the variants of one image.
_MAX_CLUSTER_SIZE = 9
_CLUSTER_DISTANCES = (
    NEAR_DUPLICATE_DISTANCE / 10,
    NEAR_DUPLICATE_DISTANCE / 3,
    NEAR_DUPLICATE_DISTANCE,
)


def _find_components(pairs: np.ndarray, image_count: int) -> np.ndarray:
    """Return each image's connected component in the graph with the (n, 2) edges `pairs`."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (image_count, image_count))
    return connected_components(graph, directed=False)[1]


class ImageGroups:
    """Two nested partitions of a dataset's N images.

    Attributes:
        clusters: (N,) indices. A cluster holds the copies of one image, and is never divided.
        groups: (N,) indices. A group holds all clusters that are linked as near copies or
            consecutive frames. It is divided only if a class requires that.
    """

    def __init__(self, table: AnnotationTable) -> None:
        paths = [table.get_path(image_index) for image_index in range(len(table))]
        names = [
            os.path.join(os.path.dirname(path), near_duplicates.get_original_name(path))
            for path in paths
        ]
        descriptors = compute_descriptors(table.thumbnails)
        image_indices = np.arange(len(paths))
        order = near_duplicates.argsort_names(names)
        self._name_ranks = np.argsort(order)

        copy_pairs = near_duplicates.find_duplicates(paths, table.digests)
        frame_pairs = near_duplicates.find_adjacent_frames(names, order, table.shapes, descriptors)
        adjacent_pairs = np.stack([order[:-1], order[1:]], 1)
        hashed_pairs = near_duplicates.find_near_duplicates(
            descriptors, image_indices, image_indices
        )
        near_pairs = np.concatenate([adjacent_pairs, hashed_pairs])
        distances = near_duplicates.compute_distances(descriptors, near_pairs)
        costs = np.repeat([3.0, 4.0], [len(adjacent_pairs), len(hashed_pairs)]) + distances
        is_near = distances < NEAR_DUPLICATE_DISTANCE
        near_pairs, distances = near_pairs[is_near], distances[is_near]

        self._pairs = np.concatenate([copy_pairs, frame_pairs, near_pairs])
        fixed_costs = np.repeat([1.0, 2.0], [len(copy_pairs), len(frame_pairs)])
        self._costs = np.concatenate([fixed_costs, costs[is_near]])
        self.groups = _find_components(self._pairs, len(paths))
        self.clusters = _find_clusters(copy_pairs, near_pairs, distances, len(paths))

    @cached_property
    def _spanning_tree(self) -> csr_array:
        """The symmetric minimum spanning forest of the links between images."""
        # A sparse matrix sums the costs of a repeated pair; the first is the lowest.
        image_count = len(self.groups)
        pairs = np.sort(self._pairs, axis=1)
        first = np.unique(pairs[:, 0] * image_count + pairs[:, 1], return_index=True)[1]
        graph = csr_array((self._costs[first], tuple(pairs[first].T)), (image_count, image_count))
        tree = minimum_spanning_tree(graph)
        return csr_array(tree + tree.T)

    def order_clusters(self, group: int) -> np.ndarray:
        """Return a group's cluster indices, from its last image outward along the closest links.

        A prefix of this order has few links to the rest. For a video, it is the final segment.
        """
        members, tree = np.flatnonzero(self.groups == group), self._spanning_tree
        visited: dict[int, None] = {}
        frontier = [(0.0, int(members[self._name_ranks[members].argmax()]))]
        while frontier:
            image_index = heapq.heappop(frontier)[1]
            visited[image_index] = None
            edges = slice(tree.indptr[image_index], tree.indptr[image_index + 1])
            for edge in zip(tree.data[edges].tolist(), tree.indices[edges].tolist()):
                if edge[1] not in visited:
                    heapq.heappush(frontier, edge)
        return np.array(list(dict.fromkeys(self.clusters[list(visited)].tolist())))


def _find_clusters(
    copy_pairs: np.ndarray, near_pairs: np.ndarray, distances: np.ndarray, image_count: int
) -> np.ndarray:
    """Join exact copies, and near copies at the largest distance that keeps the cluster small."""
    unique_images = np.unique(_find_components(copy_pairs, image_count), return_index=True)[1]
    links = [copy_pairs]
    for max_distance in _CLUSTER_DISTANCES:
        pairs = near_pairs[distances < max_distance]
        components = _find_components(np.concatenate([copy_pairs, pairs]), image_count)
        is_small = np.bincount(components[unique_images]) <= _MAX_CLUSTER_SIZE
        links.append(pairs[is_small[components[pairs[:, 0]]]])
    return _find_components(np.concatenate(links), image_count)
