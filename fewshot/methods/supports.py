"""The objects that stand for their class."""

from collections import Counter

from detectron2.config import CfgNode

from dape_d2.data.dataset import Dataset, Record

# Far more than any benchmark's K; a base data set need not be read whole.
MAX_SUPPORTS = 200
EPISODE_KEYS = ("META.WAYS", "META.MAX_SHOTS")


def add_episode_config(cfg: CfgNode) -> None:
    """The keys that episodic methods share."""
    meta = cfg.setdefault("META", CfgNode())
    # Classes in an episode.
    meta.WAYS = 5
    # In training, a support is the mean of 1 to this many objects.
    meta.MAX_SHOTS = 1


def support_records(dataset: Dataset) -> list[Record]:
    """Records that hold the first `MAX_SUPPORTS` objects of each class, and no others."""
    seen: Counter[int] = Counter()
    records = []
    for record in dataset.records:
        kept = []
        for annotation in record["annotations"]:
            if not annotation.get("iscrowd") and seen[annotation["category_id"]] < MAX_SUPPORTS:
                seen[annotation["category_id"]] += 1
                kept.append(annotation)
        if kept:
            records.append(record | {"annotations": kept})
    return records
