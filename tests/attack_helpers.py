"""Small attacks and networks for the tests of attacks."""

import torch

import advhub
import toy_models
from advhub.registry import get_registry

BACKWARD_ATTACKS = ["sgm", "bpa", "tgr"]  # they need operations that the toy networks lack
TRANSFER_ATTACKS = [
    component.entry.name
    for component in get_registry().list_components("attacks")
    if component.plugin == "transfer" and component.entry.name not in BACKWARD_ATTACKS
]
_FAST_PARAMETERS = {"steps": 3, "budget": 6, "copies": 3, "neighbours": 3, "probes": 3}


def make_fast_attack(name, **parameters):
    """Build an attack with few steps. Parameters that it does not have are ignored."""
    component = get_registry().find("attacks", name.partition("(")[0])
    valid_names = {parameter.name for parameter in component.list_parameters()}
    parameters = _FAST_PARAMETERS | parameters
    return advhub.attack(name, **{key: value for key, value in parameters.items() if key in valid_names})


def make_photo_network(name):
    """Build an untrained timm or torchvision network whose batch norms have statistics of real images."""
    import timm
    import torchvision

    torch.manual_seed(0)
    library, _, name = name.rpartition(" ")
    create_model = torchvision.models.get_model if library else timm.create_model
    network = create_model(name, num_classes=10, **({"img_size": 64} if "vit" in name else {}))
    with torch.no_grad():
        network(toy_models.make_images(4, (64, 64)))
    return network.eval()


def is_misclassified(network, x, y):
    return toy_models.predict_labels(network, x) != y
