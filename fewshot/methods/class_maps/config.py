"""The method's keys. The docs' glossary defines their terms."""

from detectron2.config import CfgNode

from dape_d2.config.checks import numbers, require_lists, require_not_negative, require_positive
from dape_d2.utils.errors import DapeError

from ..supports import EPISODE_KEYS, add_episode_config

SECTIONS = ("CLASS_MAPS", *EPISODE_KEYS, "META.TEST_WAYS", "META.BLIND_SHARE")
TEST_KEYS = (
    "META.TEST_WAYS",
    *(f"CLASS_MAPS.{key}" for key in ("FIXED_LIMITS", "VOTING_IOU", "PRESENCE_LEVEL")),
    *(f"CLASS_MAPS.{key}" for key in ("CROWDED_SHARE", "CROWDED_SCORE", "REFINED_SCORE")),
    *(
        f"CLASS_MAPS.{key}"
        for key in ("REFINED_BOXES", "REFINER_PASSES", "REFINER_SHARE", "DECODER_ERROR")
    ),
)
# From format version 1.
RENAMED = {
    "MetaDAPEOnMaps": "ClassMaps",
    "META.ON_SHOTS": "CLASS_MAPS.ON_SHOTS",
    "META.STEM_DIM": "CLASS_MAPS.STEM_DIM",
    "META.WORDS": "CLASS_MAPS.CLUSTERS",
    "META.WORD_WEIGHT": "CLASS_MAPS.CLUSTER_WEIGHT",
    "space.words": "space.clusters",
}
# Whether such a model learned through tiles is not known.
FORMER_DEFAULTS = {"TEST.TILES.ALWAYS": False}


def add_class_maps_config(cfg: CfgNode) -> None:
    add_episode_config(cfg)
    # An image is searched for at least this many of its likeliest classes.
    cfg.META.TEST_WAYS = 4
    # Appearance dropout: in base training, this share of classes must be found from maps alone.
    cfg.META.BLIND_SHARE = 0.3

    adapt = cfg.ADAPT
    # The base model's classes keep their supports, and are not trained.
    adapt.KEEP_KNOWN = False
    # With KEEP_KNOWN, those of them that the shots show go on learning from those.
    adapt.UPDATE_KNOWN = False
    # Classes that each image is asked for.
    adapt.WAYS = 2
    # What reaches this level in a class map is an ignore region; 0 trusts the labels.
    adapt.DOUBT_LEVEL = 0.15
    # How much of mosaics to add to the shots' images.
    adapt.MOSAIC_MEGAPIXELS = 0.0
    # The share of their pieces that may be turned on their side or head.
    adapt.MOSAIC_TURNS = 0.0
    # Centre and whiten the tokens by the shots' images, not by the base model's.
    adapt.OWN_SPACE = False

    # For `dape adapt`: none, normal or high.
    adapt.EFFORT = "normal"

    general = cfg.PRETRAIN = CfgNode()
    # For `dape pretrain`: steps of the refiner alone, and generated worlds for them.
    general.EDGE_STEPS = 4000
    general.EDGE_WORLDS = 400
    # The worlds and the real images that the tasks come from. The backbone sees each image once.
    general.WORLDS = 280
    general.IMAGES = 1100
    general.REAL_TASKS = 350

    maps = cfg.CLASS_MAPS = CfgNode()
    # Set by the method while it trains on shots.
    maps.ON_SHOTS = False
    maps.STEM_DIM = 32
    # Clusters of the training images' tokens, and how far they draw a single support to them.
    maps.CLUSTERS = 2048
    maps.CLUSTER_WEIGHT = 2.0
    # On, META.TEST_WAYS, MODEL.DAPE.NUM_QUERIES and TEST.DETECTIONS_PER_IMAGE are hard limits.
    # Off, an image that holds more raises them.
    maps.FIXED_LIMITS = False
    # At most, for each class. Every token learns its object in any case, so more only cost time.
    maps.TRAINING_QUERIES = 300
    # Whether the network is told the sizes of a class's supports.
    maps.GEOMETRY = False
    # Whether a last stage reads the pixels around each box.
    maps.REFINER = False
    # The crops of each image that it learns from in a step.
    maps.TRAINING_CROPS = 24
    # It looks at an image's best boxes, at least this many, and at each this often (up to 4).
    maps.REFINED_BOXES = 50
    maps.REFINER_PASSES = 4
    # It leaves alone those that score no more than this.
    maps.REFINED_SCORE = 0.0
    # Its weight in the geometric mean of the two stages' scores.
    maps.REFINER_SHARE = 0.6
    # In tokens. Where it doubts an edge this much, it counts as much as the decoder.
    maps.DECODER_ERROR = 0.35

    # Models of format version 1 do not hold the rest, so a new default needs a migration.
    # A prototype is drawn towards this many clusters, this many times.
    maps.NEIGHBOURS = 6
    maps.NEIGHBOUR_ROUNDS = 2
    # Supports a class, and the share of an object's surroundings that is taken off its support.
    maps.BANK_SIZE = 64
    maps.CONTEXT_SHARE = 0.3
    # What a class map reads on a typical object, and the share more on a class's only support.
    maps.OBJECT_LEVEL = 0.4
    maps.SUPPORT_BIAS = 0.4
    # The inverse temperature of comparisons within the maps, and the level of an absent rival.
    maps.SHARPNESS = 20.0
    maps.RIVAL_FLOOR = 0.15
    # Factors that bring each input of the network to about unit size.
    maps.MAP_GAINS = [5.0, 5.0, 4.5, 3.0, 2.0, 2.0, 5.0, 1.0]
    maps.CROP_GAINS = [2.0, 3.0, 10.0]
    maps.COSINE_OFFSET = 4.0
    # A crop has this many cells a side, and reaches this many times as far as its box.
    maps.CROP_CELLS = 10
    maps.CROP_SCALE = 2.0
    # A box's content is pooled under a Gaussian of this fraction of its side.
    maps.CONTENT_SIGMA = 0.25
    # In tokens, so that nothing depends on the size of the image.
    maps.ANCHOR_SIDE = 6.0
    # NMS among the first stage's votes, of which it looks at this many for each query.
    maps.PROPOSAL_NMS_THRESH = 0.6
    maps.NMS_CANDIDATES = 6
    # How long a chain of overlapping boxes NMS resolves.
    maps.NMS_ROUNDS = 3
    # A detection's box is the mean of those that overlap it this much.
    maps.VOTING_IOU = 0.6
    # Every class whose map reaches this level is searched for.
    maps.PRESENCE_LEVEL = 0.15
    # A class gets twice the queries while more than this share of them reach this score.
    maps.CROWDED_SHARE = 0.33
    maps.CROWDED_SCORE = 0.3


def check_model_config(cfg: CfgNode) -> None:
    counts = ("STEM_DIM", "CLUSTERS", "NEIGHBOURS", "BANK_SIZE", "CROP_CELLS", "NMS_CANDIDATES")
    sizes = ("CROP_SCALE", "CONTENT_SIGMA", "ANCHOR_SIDE", "OBJECT_LEVEL")
    require_positive(cfg, *EPISODE_KEYS, "META.TEST_WAYS")
    more = ("TRAINING_QUERIES", "TRAINING_CROPS", "REFINED_BOXES", "DECODER_ERROR")
    require_positive(cfg, *(f"CLASS_MAPS.{key}" for key in (*counts, *sizes, *more)))
    require_not_negative(cfg, "CLASS_MAPS")
    if not (1 <= cfg.CLASS_MAPS.REFINER_PASSES <= 4 and cfg.CLASS_MAPS.REFINER_SHARE < 1):
        raise DapeError("CLASS_MAPS.REFINER_PASSES must be 1 to 4, and REFINER_SHARE below 1.")
    for key, count in (("CLASS_MAPS.MAP_GAINS", 8), ("CLASS_MAPS.CROP_GAINS", 3)):
        require_lists(cfg, {key: numbers(count)})
