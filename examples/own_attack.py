"""Assemble an attack from parts, and compare it with MI-FGSM: python own_attack.py PHOTOS"""

import sys

import advhub
from advhub.attacks import Iterative, estimators, losses, updates, views

shuffled = Iterative(
    steps=10,
    loss=losses.logit,
    views=[views.diverse(), views.shuffled_blocks(blocks=2)],
    estimators=[estimators.look_ahead(), estimators.mean_over(4)],
    updates=[updates.smooth(5), updates.l1_normalise, updates.momentum(), updates.steepest],
)
run = advhub.transfer(
    ["resnet=timm:resnet18.a1_in1k", "mobilenet=timm:mobilenetv3_large_100.ra_in1k"],
    data=sys.argv[1],
    sources="resnet",
    attacks={"shuffled": shuffled, "mi-fgsm": "mi-fgsm"},
    eps="8/255",
    limit=16,
)
print(run.results[["attack", "target", "rate", "gradients"]])
