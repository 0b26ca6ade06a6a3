# The tables of Liu, Chen, Liu and Song (ICLR 2017), on models of both frameworks.
#   advhub run examples/liu-study.yaml --data photos/ --labels labels.csv
# The label table needs a target column. There is no eps: RMSD measures the distortion.
models:
  resnet18: keras-hub:hf://timm/resnet18.a1_in1k
  resnet34: timm:resnet34.a1_in1k
  mobilenet2: timm:mobilenetv2_100.ra_in1k
  mobilenet3: timm:mobilenetv3_large_100.ra_in1k
only_correct: true
fusion: probabilities

trials:
  # One model at a time, at the paper's distortion.
  - attacks: [optimization(rmsd=23), fg(rmsd=23), fgsm(rmsd=23), gaussian-noise(rmsd=23)]
  - attacks: [optimization(rmsd=23), fg(rmsd=23)]
    targeted: true
  # Each model held out from an ensemble of the others.
  - attacks: ["optimization(per_member=true, rmsd=17.5)", fg(rmsd=17.5)]
    leave_one_out: true
  - attacks: ["optimization(per_member=true, rmsd=30.5)", fg(rmsd=30.5)]
    leave_one_out: true
    targeted: true
