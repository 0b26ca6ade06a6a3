# Five attacks and three seeds, from one source to six targets.
#   advhub run examples/compare-attacks.yaml --data photos/ --labels labels.csv
models:
  resnet18: timm:resnet18.a1_in1k
  resnet34: timm:resnet34.a1_in1k
  resnet50: timm:resnet50.a1_in1k
  efficientnet: timm:efficientnet_b0.ra_in1k
  mobilenet2: timm:mobilenetv2_100.ra_in1k
  mobilenet3: timm:mobilenetv3_large_100.ra_in1k
sources: resnet18
attacks: [bim, mi-fgsm, di-fgsm, ti-fgsm, auto-transfer(budget=10)]
baseline: mi-fgsm
seeds: [0, 1, 2]
eps: 16/255
