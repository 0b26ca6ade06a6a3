"""Models: each is a `torch.nn.Module` from float32 NCHW pixels in [0, 1] to logits."""

from advhub.local_paths import require_existing_path
from advhub.models.adapter import Network
from advhub.models.autograd_bridge import VjpCallback, VjpFunction, call_foreign
from advhub.models.backward_rule_model import attach_site_visitor
from advhub.models.backward_sites import (
    BackwardFunction,
    BackwardRule,
    BackwardSite,
    PoolingWindow,
    SiteBackward,
    SiteKind,
    SiteVisitor,
)
from advhub.models.base import (
    INPUT_OF,
    AffineIntervention,
    LayerInfo,
    Model,
    ModelOutput,
    SurrogateKind,
    validate_images,
    validate_pixel_range,
)
from advhub.models.class_names import ClassIndex, find_shared_classes
from advhub.models.ensembles import Ensemble, Fusion, ensemble
from advhub.models.export import FrozenModule, export_model
from advhub.models.file_loading import (
    compute_file_digest,
    reject_non_model_file,
    require_trust,
    summarize_error,
)
from advhub.models.image_ops import (
    Interpolation,
    Size,
    as_tensor_like,
    gather_pixels,
    resize_images,
    run_deterministically,
    sample_grid,
)
from advhub.models.loading import load_model
from advhub.models.model_config import Decision, EvaluationCrop, ModelConfig, infer_config_from_shape
from advhub.models.outputs import Activation, NetworkOutput, reshape_to_rows
from advhub.models.probing import (
    cache_during_attack,
    compute_projected_gradient,
    isolate_inspection,
    make_probe_images,
    project_to_scalar,
)
from advhub.models.wrapper import ModelWrapper, align_class_order
from advhub.runtime import expecting
from advhub.user_code import import_object, list_user_modules

__all__ = [
    "INPUT_OF",
    "Activation",
    "AffineIntervention",
    "BackwardFunction",
    "BackwardRule",
    "BackwardSite",
    "ClassIndex",
    "Decision",
    "Ensemble",
    "EvaluationCrop",
    "FrozenModule",
    "Fusion",
    "Interpolation",
    "LayerInfo",
    "Model",
    "ModelConfig",
    "ModelOutput",
    "ModelWrapper",
    "Network",
    "NetworkOutput",
    "PoolingWindow",
    "SiteBackward",
    "SiteKind",
    "SiteVisitor",
    "Size",
    "SurrogateKind",
    "VjpCallback",
    "VjpFunction",
    "align_class_order",
    "as_tensor_like",
    "attach_site_visitor",
    "cache_during_attack",
    "call_foreign",
    "compute_file_digest",
    "compute_projected_gradient",
    "ensemble",
    "expecting",
    "export_model",
    "find_shared_classes",
    "gather_pixels",
    "import_object",
    "infer_config_from_shape",
    "isolate_inspection",
    "list_user_modules",
    "load_model",
    "make_probe_images",
    "project_to_scalar",
    "reject_non_model_file",
    "require_existing_path",
    "require_trust",
    "reshape_to_rows",
    "resize_images",
    "run_deterministically",
    "sample_grid",
    "summarize_error",
    "validate_images",
    "validate_pixel_range",
]
