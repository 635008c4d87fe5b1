"""TensorRT's plugins for Caffe and UFF models, which ONNX's own operators replace."""

from glassrt.compiler.frontend.registry import REFUSED_IN_ANY_DOMAIN

_ANCHORS = "a Constant that holds the boxes"
_PROPOSALS = "TopK and NonMaxSuppression"
REPLACEMENTS = {
    "CropAndResize": "RoiAlign",
    "CropAndResizeDynamic": "RoiAlign",
    "DetectionLayer_TRT": "NonMaxSuppression",
    "GridAnchor_TRT": _ANCHORS,
    "GridAnchorRect_TRT": _ANCHORS,
    "NMS_TRT": "NonMaxSuppression",
    "NMSDynamic_TRT": "NonMaxSuppression",
    "PriorBox_TRT": _ANCHORS,
    "Proposal": _PROPOSALS,
    "ProposalDynamic": _PROPOSALS,
    "ProposalLayer_TRT": _PROPOSALS,
    "PyramidROIAlign_TRT": "one RoiAlign for each level",
    "Region_TRT": "Sigmoid and Softmax",
    "RPROI_TRT": "NonMaxSuppression and MaxRoiPool",
    "Split": "the standard domain's Split",
}
REFUSED_IN_ANY_DOMAIN.update(
    (name, f"a TensorRT plugin that is not built in; in ONNX, use {replacement}")
    for name, replacement in REPLACEMENTS.items()
)
