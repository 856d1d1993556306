from .criterion import SetCriterion, count_objects
from .matchers import HungarianMatcher, OneToManyMatcher

__all__ = ["HungarianMatcher", "OneToManyMatcher", "SetCriterion", "count_objects"]
