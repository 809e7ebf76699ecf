"""Cluster-bootstrap resamples, shared by all models and metrics so that differences pair."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fraud_core.evaluation.estimate import Estimate

RESAMPLE_COUNT = 1000
MIN_GROUPS = 20
MAX_CLUSTERS = 4096


@dataclass(frozen=True)
class Resamples:
    """The multiplicity of each cluster in each bootstrap resample. Create it with `draw`.

    Column 0 of `counts` is the original sample: every cluster once.

    Example:
        >>> resamples = Resamples.draw(np.arange(100) // 2)  # 50 accounts of 2 rows.
        >>> resamples.estimate_total(np.ones(100)).value
        100.0
    """

    clusters: np.ndarray  # (row_count,) each row's cluster index.
    counts: np.ndarray  # (cluster_count, 1 + resample_count) uint8.
    float_counts: np.ndarray  # The same as float64, for matrix products.
    is_clustered: bool

    @classmethod
    def draw(cls, groups: np.ndarray, resample_count: int = RESAMPLE_COUNT, seed: int = 0) -> Self:
        """Resample whole groups, such as accounts; or rows, if there are under MIN_GROUPS groups.

        Groups are assigned at random to at most MAX_CLUSTERS clusters. Clusters are independent if
        groups are, so the intervals are unchanged, and `counts` fits in the CPU cache.

        Args:
            groups: (row_count,) each row's group.
            resample_count: The number of bootstrap resamples.
            seed: The seed of the random generator.

        Returns:
            Resamples for `measure`.
        """
        random = np.random.default_rng(seed)
        group_indices = np.unique(groups, return_inverse=True)[1]
        if not (is_clustered := bool(group_indices.max() + 1 >= MIN_GROUPS)):
            group_indices = np.arange(len(groups))
        group_count = int(group_indices.max()) + 1
        cluster_count = min(group_count, MAX_CLUSTERS)
        clusters = (random.permutation(group_count) % cluster_count)[group_indices]
        counts = np.ones((1 + resample_count, cluster_count), np.uint8)
        for resample in counts[1:]:
            resample[:] = np.bincount(
                random.integers(cluster_count, size=cluster_count), minlength=cluster_count
            )
        counts = np.ascontiguousarray(counts.T)
        return cls(clusters, counts, counts.astype(np.float64), is_clustered)

    def select_rows(self, indices: np.ndarray | slice) -> Self:
        """Return the same resamples, restricted to the rows `indices`."""
        return replace(self, clusters=self.clusters[indices])

    def estimate_total(self, values: np.ndarray) -> Estimate:
        """Return the sum of (row_count,) values."""
        return Estimate(np.bincount(self.clusters, values, len(self.counts)) @ self.float_counts)

    def estimate_bin_totals(
        self, values: np.ndarray, bins: np.ndarray, bin_count: int
    ) -> list[Estimate]:
        """Return the sum of (row_count,) values in each bin."""
        cluster_count = len(self.counts)
        cluster_totals = np.bincount(
            bins * cluster_count + self.clusters, values, bin_count * cluster_count
        )
        return list(
            map(Estimate, cluster_totals.reshape(bin_count, cluster_count) @ self.float_counts)
        )
