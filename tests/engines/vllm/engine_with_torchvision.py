"""`engine`, for a model with images on a CPU. scripts/test-vllm keeps torchvision apart from the other packages."""

import runpy
import sys

import torch

if __name__ == "__main__":
    sys.path.append(f"{sys.prefix}/for-images")
    for name in ("nms", "qnms"):  # Its operators do not load beside a CPU build of torch, and it fails without these.
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    runpy.run_module(f"{__package__}.engine", run_name="__main__")
