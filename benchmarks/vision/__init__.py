"""ResNet-50 and ViT-base beside their peers, on one image and on a batch."""
