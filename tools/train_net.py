#!/usr/bin/env python
"""Train or evaluate one config, with Detectron2's usual flags. `dape train` is the same."""

import json
from argparse import Namespace
from collections.abc import Sequence

from dape_tools.console import command

EXAMPLES = """
Examples:
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --num-gpus 8
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --eval-only MODEL.WEIGHTS output/model
"""


def run(args: Namespace) -> None:
    """The work of one process."""
    with command():
        from detectron2.utils import comm

        from dape_d2.config import load_config
        from dape_d2.engine.jobs import score_only, train_and_score
        from fewshot.config import fewshot_defaults

        cfg = load_config(args.config_file, args.opts, fewshot_defaults())
        scores = (score_only if args.eval_only else train_and_score)(cfg, args.resume)
        if scores and comm.is_main_process():
            print(json.dumps(scores, indent=1))


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        import torch
        from detectron2.engine import default_argument_parser, launch

        parser = default_argument_parser(EXAMPLES)
        args = parser.parse_args(argv)
        if not args.config_file:
            parser.error("--config-file is required")
        processes = max(1, args.num_gpus)
        if processes * args.num_machines > 1 and processes > torch.cuda.device_count():
            parser.error(
                f"{processes} GPUs wanted, but this machine has {torch.cuda.device_count()}"
            )
        launch(run, processes, args.num_machines, args.machine_rank, args.dist_url, args=(args,))


if __name__ == "__main__":
    main()
