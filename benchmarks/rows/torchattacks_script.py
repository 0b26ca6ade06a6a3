"""A transfer run as a user of torchattacks would write it. It stores nothing and checks nothing."""

import sys
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms


def run_transfer(photo_directory: Path, weights: list[str]) -> list[int]:
    """Attack the first model. Return each model's number of correct clean and adversarial photos."""
    import torchattacks

    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    networks = [
        torch.nn.Sequential(normalize, timm.create_model(name, pretrained=True)).eval() for name in weights
    ]
    transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    dataset = datasets.ImageFolder(photo_directory, transform)
    correct_counts = []
    for x, directory_indices in torch.utils.data.DataLoader(dataset, 8):
        y = torch.tensor([int(dataset.classes[index]) for index in directory_indices])
        x_adv = torchattacks.PGD(networks[0])(x, y)
        with torch.no_grad():
            correct_counts.append(
                [(network(images).argmax(1) == y).sum() for network in networks for images in (x, x_adv)]
            )
    return torch.tensor(correct_counts).sum(0).tolist()


if __name__ == "__main__":
    print(run_transfer(Path(sys.argv[1]), sys.argv[2:]))
